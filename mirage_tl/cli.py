"""The `mirage-tl` command. Heavy libraries are imported only by the command that needs them."""

import argparse
import json
import logging
import os
import sys
import warnings
from pathlib import Path

from mirage_tl.errors import InputError, MirageError

_LIGHTNING_COMMANDS = {
    "fit": "train one stage's module, with Lightning's command line",
    "validate": "score one stage's module on held-out data",
    "test": "the same, logged as a test",
}


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    try:
        if arguments and arguments[0] in _LIGHTNING_COMMANDS:
            _lightning(argv)
            return 0
        parser = _parser()
        options, rest = parser.parse_known_args(arguments)
        if options.command == "run":
            _run(options, *_config_and_overrides(rest))
        else:
            _evaluate(parser.parse_args(arguments))
    except (MirageError, OSError) as error:
        print(f"mirage-tl: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mirage-tl", description="Goal-conditioned RL by planning over a learned latent graph."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="explore, train every stage and score the agent",
        usage="mirage-tl run [PRESET|FILE.yaml] [options] [key=value ...]",
        description="The presets are umaze, which is the default, and smoke.",
        epilog="Any setting can follow as graph.nodes=200 or --graph.nodes 200, and any flag of "
        "Lightning's Trainer as --trainer.accelerator cpu. The same command resumes a run.",
        allow_abbrev=False,
    )
    run.add_argument("--seed", help="seeds every stage (default: 0)")
    run.add_argument("--out", type=Path, help="the run folder (default: under lightning_logs/)")
    run.add_argument("--data", help="a run folder or its trajectories.pt, in place of exploring")
    run.add_argument("--print-config", action="store_true", help="show every setting, and stop")

    score = commands.add_parser("eval", help="score a run or a shipped agent")
    score.add_argument("agent", help="a run folder, or a shipped agent such as umaze")
    score.add_argument(
        "--backend",
        choices=("warp", "mujoco", "gymnasium"),
        help="gymnasium is the stock environment (default: warp on a GPU, else mujoco)",
    )
    score.add_argument("--episodes", type=int, default=256, help="default: 256")
    score.add_argument("--seed", type=int, help="of starts and goals (default: the run's own)")
    score.add_argument("--json", action="store_true", help="print the metrics as JSON")
    for name, purpose in _LIGHTNING_COMMANDS.items():
        commands.add_parser(name, help=purpose)
    return parser


def _config_and_overrides(words: list[str]) -> tuple[str, list[str]]:
    """The preset or file, and `key=value` for each `key=value`, `--key=value` and `--key value`."""
    source, overrides = "umaze", []
    if words and not words[0].startswith("-") and ("=" not in words[0] or Path(words[0]).is_file()):
        source, *words = words
    remaining = iter(words)
    for word in remaining:
        if word.startswith("--") and "=" not in word and (value := next(remaining, None)):
            word = f"{word}={value}"
        if "=" not in word:
            raise InputError(f"{word} has no value: settings are written as graph.nodes=200")
        overrides.append(word.removeprefix("--"))
    return source, overrides


def _quieten_lightning() -> None:
    """Hides notices about things that a user of this package cannot change."""
    import lightning  # noqa: F401  (it sets its loggers' levels when imported)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        ".*smaller than the logging interval",
        ".*LeafSpec.* is deprecated",
    ):
        warnings.filterwarnings("ignore", message)


def _run(options: argparse.Namespace, source: str, overrides: list[str]) -> None:
    from mirage_tl.presets import load_config, to_yaml

    if options.seed is not None:
        overrides.append(f"seed={options.seed}")
    if options.data is not None:
        overrides.append(f"data={json.dumps(options.data, ensure_ascii=False)}")
    config = load_config(source, overrides)
    if options.print_config:
        print(to_yaml(config), end="")
        return

    _quieten_lightning()
    from mirage_tl.evaluation.score import headline
    from mirage_tl.pipeline import PICTURE, default_folder, run_pipeline

    folder = (options.out or default_folder(Path(source).stem, config)).expanduser()
    print(f"Run folder: {folder}", flush=True)
    print(headline(run_pipeline(config, folder)))
    print(f"The graph and some routes: {folder / PICTURE}")


def _evaluate(options: argparse.Namespace) -> None:
    from mirage_tl.config import EvaluationConfig, RunConfig, validated

    validated(EvaluationConfig, {"episodes": options.episodes})
    validated(RunConfig, {"seed": options.seed or 0})

    from mirage_tl.agent import load
    from mirage_tl.envs.maze_env import default_device
    from mirage_tl.evaluation.score import evaluate, headline, summarise

    agent = load(options.agent, default_device(options.backend))
    seed = agent.run.seed_for("evaluation") if options.seed is None else options.seed
    metrics = summarise(evaluate(agent, options.episodes, seed, options.backend, progress=True))
    print(json.dumps(metrics, indent=2) if options.json else headline(metrics))


def _lightning(argv: list[str] | None) -> None:
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # about Lightning's calls
    _quieten_lightning()
    from mirage_tl.lightning_cli import StageCLI

    StageCLI(argv)
