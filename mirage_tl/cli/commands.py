"""The `mirage-tl` command. Heavy libraries are imported only by the command that needs them."""

import argparse
import json
import logging
import os
import re
import signal
import sys
import warnings
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from mirage_tl.errors import InputError, MirageError
from mirage_tl.files import refuse_to_overwrite

_DATA = "a Minari id or folder, an OGBench name or .npz, a D4RL .hdf5, or a run folder"
_VIDEO = Path("lightning_logs/episode.gif")
_LIGHTNING_COMMANDS = {
    "fit": "train one stage's module, with Lightning's command line",
    "validate": "score one stage's module on held-out data",
    "test": "the same, logged as a test",
}


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    try:
        if arguments and arguments[0] in _LIGHTNING_COMMANDS:
            _lightning(arguments)
            return 0
        parser = _parser()
        options, rest = parser.parse_known_args(arguments)
        if options.command in _TAKE_SETTINGS:
            _TAKE_SETTINGS[options.command](options, rest)
        else:
            commands = {"eval": _evaluate, "inspect": _inspect, "report": _report}
            commands[options.command](parser.parse_args(arguments))
    except (MirageError, OSError) as error:
        print(f"mirage-tl: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or re.search("allocate|out of memory", str(error))):
            raise
        print(f"mirage-tl: error: out of memory, so choose smaller sizes: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns it into status 1
            return 128 + signal.SIGINT
        raise
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mirage-tl", description="Goal-conditioned RL by planning over a learned latent graph."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="explore, train every stage and score the agent",
        usage="mirage-tl run [PRESET|FILE.yaml|RUN] [options] [key=value ...]",
        description="The presets are umaze, which is the default, smoke, umaze-latent, paper, "
        "the rows of the paper's table such as rs-lsg-lg-inverse, and more in the manual. "
        "--recipe paper runs a row as the paper does. A run folder, such as one from `fit`, goes "
        "on from the stages that it has: in place, or as a copy in --out.",
        epilog="Any setting can follow as graph.nodes=200 or --graph.nodes 200, and any flag of "
        "Lightning's Trainer as --trainer.accelerator cpu. The same command resumes a run.",
        allow_abbrev=False,
    )
    run.add_argument("--out", type=Path, help="the run folder (default: under lightning_logs/)")
    run.add_argument("--data", help=f"{_DATA}, in place of exploring")
    run.add_argument("--env", metavar="ID", help="the Gymnasium id to score an offline run in")
    run.add_argument("--until", metavar="STAGE", help="stop when this stage is done")
    run.add_argument("--print-config", action="store_true", help="show every setting, and stop")

    collect = commands.add_parser(
        "collect",
        help="explore and write a Minari dataset, or make one of OGBench's again",
        usage="mirage-tl collect [PRESET|FILE.yaml] [options] [key=value ...]",
        allow_abbrev=False,
    )
    collect.add_argument(
        "--out",
        type=Path,
        help="an .npz file for OGBench's, or else a folder (default: Minari's own)",
    )
    collect.add_argument("--id", help="its Minari id (default: explored-seedN-v0)")

    graph = commands.add_parser(
        "graph",
        help="learn an encoder and a graph from data alone",
        usage="mirage-tl graph [PRESET|FILE.yaml|RUN] [options] [key=value ...]",
        allow_abbrev=False,
    )
    graph.add_argument("--data", help=_DATA)
    graph.add_argument("--out", type=Path, help="the run folder (default: RUN)")
    for command in (run, collect, graph):
        command.add_argument("--seed", help="seeds every stage (default: 0)")
        command.add_argument("--maze", help="a maze's name, or a text, JSON or YAML file")

    inspect = commands.add_parser("inspect", help="summarise a dataset, and plot its coverage")
    inspect.add_argument("data", help=_DATA)
    inspect.add_argument("--json", action="store_true", help="print the summary as JSON")
    inspect.add_argument("--picture", type=Path, help="default: under lightning_logs/coverage/")

    for command in (run, graph, inspect):
        command.add_argument(
            "--position",
            nargs="*",
            type=int,
            metavar="COLUMN",
            help="the columns of an observation that are a position, or none if it has no position "
            "(default: a known robot's)",
        )

    sweep = commands.add_parser(
        "sweep",
        help="run several configs over several seeds, and write their table",
        usage="mirage-tl sweep STUDY|PRESET|FILE.yaml... [key=value ...] [options]",
        description="A study is a shipped one, such as table-tuned, or a file that lists runs.",
        epilog="The same command resumes a sweep. Several processes can share one.",
        allow_abbrev=False,
    )
    sweep.add_argument("--seeds", nargs="+", type=int, help="default: the study's, or 0 1 2")
    sweep.add_argument("--results", type=Path, help="default: docs/results/NAME.json")

    score = commands.add_parser("eval", help="score a run or a shipped agent")
    score.add_argument("agent", help="a run folder, or a shipped agent such as umaze")
    score.add_argument(
        "--backend",
        choices=("warp", "mujoco", "gymnasium"),
        help="gymnasium is the reference environment (default: warp on a GPU)",
    )
    score.add_argument("--env", metavar="ID", help="a Gymnasium id, in place of the run's task")
    score.add_argument(
        "--episodes", type=int, help="default: 256, or 250 in a benchmark's own task"
    )
    score.add_argument("--seed", type=int, help="of starts and goals (default: the run's own)")
    score.add_argument("--json", action="store_true", help="print the metrics as JSON")
    score.add_argument(
        "--video",
        nargs="?",
        type=Path,
        const=_VIDEO,
        help="also film an episode, as a .gif or .mp4 (default: %(const)s)",
    )

    report = commands.add_parser("report", help="write an HTML page on a run, or compare several")
    report.add_argument("runs", nargs="+", help="run folders or shipped agents")
    report.add_argument("--episodes", type=int, default=64, help="for the pictures (default: 64)")
    report.add_argument("--out", type=Path, help="default: lightning_logs/report.html")
    for command in (run, collect, graph, score, report):
        command.add_argument(
            "--trust", action="store_true", help="a run may import the classes that it names"
        )
    for name, purpose in _LIGHTNING_COMMANDS.items():
        commands.add_parser(name, help=purpose)
    return parser


def _names_a_config(word: str) -> bool:
    return not word.startswith("-") and ("=" not in word or Path(word).is_file())


def _overrides(words: list[str]) -> list[str]:
    """`key=value` for each `key=value`, `--key=value` and `--key value`."""
    remaining, overrides = iter(words), []
    for word in remaining:
        if word.startswith("--") and "=" not in word and (value := next(remaining, None)):
            word = f"{word}={value}"
        if "=" not in word:
            raise InputError(f"{word} has no value: settings are written as graph.nodes=200")
        overrides.append(word.removeprefix("--"))
    return overrides


def _quieten_lightning() -> None:
    """Hides notices about things that a user of this package cannot change."""
    import lightning  # noqa: F401  (both set their loggers' levels when imported)
    import torchrl  # noqa: F401

    for name in ("lightning.pytorch", "lightning.fabric", "torchrl"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        ".*smaller than the logging interval",
        "LightningCLI's args parameter",
        ".*configure_optimizers` will be overridden",
        "Total length of .* is zero",  # an encoder that is left untrained
        ".*LeafSpec.* is deprecated",
    ):
        warnings.filterwarnings("ignore", message)


class _Request(NamedTuple):
    """What the words and options of `run`, `collect` or `graph` ask for."""

    name: str
    config: dict[str, Any]
    out: Path | None
    source: Any  # the run that was named in place of a config, if one was


def _request(options: argparse.Namespace, words: list[str], *first: str) -> _Request:
    """The `first` overrides come before the user's."""
    _quieten_lightning()
    from mirage_tl.runs.config import PRESETS, load_config
    from mirage_tl.runs.folders import holds_a_run

    named, *words = words if words and _names_a_config(words[0]) else ["umaze", *words]
    overrides = [*first, *_overrides(words)]
    if options.seed is not None:
        overrides.append(f"seed={options.seed}")
    changes: dict[str, Any] = {"env": {"maze": options.maze}} if options.maze else {}
    if name := getattr(options, "env", None):
        if options.maze:
            raise InputError("--env and --maze each say where to score: give one")
        overrides.insert(0, "env.class_path=mirage_tl.envs.benchmark.BenchmarkTask")
        changes["env"] = {"id": name}  # a new class here would drop the overrides' `env` settings
    if getattr(options, "data", None):
        changes["data"] = options.data
    if getattr(options, "position", None) is not None:
        changes["dataset"] = {"position": options.position}
    path, out, source = Path(named).expanduser(), options.out and options.out.expanduser(), None
    if named not in PRESETS and path.is_dir():
        source, out, path = _trusted(path, options.trust), out or path, path / "config.yaml"
    elif path.name == "config.yaml" and holds_a_run(path.parent):
        _trusted(path.parent, options.trust)
    config = load_config(named if named in PRESETS else path, overrides, changes)
    return _Request(path.stem, config, out, source)


def _trusted(folder: Path, trust: bool) -> Any:
    """A run whose config is to be followed. Only with `trust` may that reach beyond the run."""
    from mirage_tl.runs.config import foreign_in
    from mirage_tl.runs.run import Run
    from mirage_tl.runs.training import named_classes

    run = Run.open(folder, trust)
    run.require_trust(foreign_in(run.config))
    code = [str(path) for path in folder.rglob("*") if path.suffix in (".py", ".pyc", ".so")]
    imported = [*named_classes(run.config["trainer"]), *run.new_part("task").imports()]
    run.require_trust([*imported, *run.config["python_path"], *code])
    if not trust and re.search(r"\$\{[^}]*[:$]", json.dumps(run.config).replace('"', "}")):
        raise InputError(
            f"the config of {folder} has a ${{...}} that could read environment variables: "
            "if you trust the run, add --trust"
        )
    return run


def _run(options: argparse.Namespace, words: list[str]) -> None:
    name, config, out, source = _request(options, words)
    from mirage_tl.evaluation.score import headline
    from mirage_tl.graph.unconfirmed import describe_routes
    from mirage_tl.runs import ranks
    from mirage_tl.runs.config import to_yaml
    from mirage_tl.runs.folders import PICTURE, REPORT
    from mirage_tl.runs.pipeline import run_pipeline

    if options.print_config:
        print(to_yaml(config), end="")
        return
    run = run_pipeline(config, out, name, options.until, several=True, source=source)
    if run.metrics() and not options.until and not ranks.number():
        print(headline(run.metrics()))
        if "routes" in run.metrics():
            print(describe_routes(run.metrics()))
        print(f"The graph and some routes: {run.folder / PICTURE}")
        print(f"The report: {run.folder / REPORT}")


def _collect(options: argparse.Namespace, words: list[str]) -> None:
    name, config, *_ = _request(options, words)
    from mirage_tl.cli.data import collect

    path = collect(config, name, options.out and options.out.expanduser(), options.id)
    print(f"The dataset: {path}")


def _graph(options: argparse.Namespace, words: list[str]) -> None:
    _, config, out, source = _request(options, words, *(["env.maze=null"] if options.data else []))
    from mirage_tl.cli.data import make_graph
    from mirage_tl.graph.unconfirmed import count_routes, describe_routes
    from mirage_tl.runs.folders import GRAPH_PICTURE
    from mirage_tl.runs.pipeline import run_pipeline

    if out is None:
        raise InputError("graph needs --out, the folder for its run")
    if (
        config["data"] is None
        and not ((source.folder if source else out) / "trajectories.pt").is_file()
    ):
        raise InputError("graph takes no step in a simulator, so it needs --data")
    if options.data and Path(options.data, "encoder.pt").expanduser().is_file():
        keeping = f"mirage-tl graph {options.data} --out {out}"
        print(f"--data takes no encoder from a run. To keep it: {keeping}", file=sys.stderr)
    if source and source.folder != out:
        run_pipeline(config, out, until="trajectories", source=source)
    run = make_graph(config, out)
    graph = run.graph()
    if not run.specs.has_actions:
        print(
            "The data has no actions, so it cannot serve the forward model, the encoder's dynamics "
            "losses or an offline policy."
        )
    print(
        f"{graph.num_nodes} nodes and {graph.num_edges} edges, {int(graph.imagined.sum())} of them "
        f"imagined: {run.folder / GRAPH_PICTURE}"
    )
    if "plan" not in graph:  # over events, routes are imagined as they are needed
        print(describe_routes(count_routes(graph)))


def _inspect(options: argparse.Namespace) -> None:
    import yaml

    from mirage_tl.cli.data import inspect

    summary = inspect(
        options.data, options.picture and options.picture.expanduser(), options.position
    )
    text = yaml.safe_dump(summary, sort_keys=False, default_flow_style=None, allow_unicode=True)
    print(json.dumps(summary, indent=2) if options.json else text.rstrip())


def _sweep(options: argparse.Namespace, words: list[str]) -> None:
    sources = list(takewhile(_names_a_config, words))
    overrides = _overrides(words[len(sources) :])
    if not sources:
        raise InputError("sweep needs a study, or some presets or config files")
    if any(override.startswith("seed=") for override in overrides):
        raise InputError("a sweep's seeds are given as --seeds 0 1 2")
    if options.results and options.results.suffix != ".json":
        raise InputError(f"--results must name a .json file, not {options.results}")

    _quieten_lightning()
    from mirage_tl.parts.values import validated
    from mirage_tl.runs.sweep import Study, load_study, run_study

    name, study = load_study(sources)
    study = validated(Study, study.model_dump() | {"seeds": options.seeds or study.seeds})
    results = (options.results or Path("docs/results", f"{name}.json")).expanduser()
    for line in run_study(study, results, overrides):
        print(line, flush=True)
    print(f"The table: {results.with_suffix('.md')}")


def _scored(options: argparse.Namespace, source: str, device: str = "cpu") -> tuple[Any, Any, Any]:
    """A stored run, its agent, and its evaluation with the number of episodes that is asked for."""
    import torch

    from mirage_tl.runs.run import Run

    run = Run.open(source, options.trust)
    task = run.config["env"]["class_path"]
    is_benchmark = task.endswith(".BenchmarkTask") or getattr(options, "env", None)
    usual = 250 if is_benchmark else 256  # five tasks share 250
    run.config["evaluation"] |= {
        "episodes": usual if options.episodes is None else options.episodes
    }
    run.device = torch.device("cpu" if is_benchmark else device)  # which plays on all cores
    run.require_trust(run.part("task").imports())
    return run, run.agent(), run.part("evaluation")


def _report(options: argparse.Namespace) -> None:
    if options.out and options.out.suffix != ".html":
        raise InputError(f"--out must name an .html file, not {options.out}")
    if options.out:
        refuse_to_overwrite(options.out.expanduser(), "--out")
    from mirage_tl.evaluation.report import write_report
    from mirage_tl.evaluation.score import summarise
    from mirage_tl.parts.values import seed_for
    from mirage_tl.runs.folders import REPORT, RUNS
    from mirage_tl.runs.pipeline import current_metrics, subject
    from mirage_tl.runs.run import Run

    subjects = []
    for name, (run, agent, evaluation) in [(each, _scored(options, each)) for each in options.runs]:
        seed = seed_for(run.config["seed"], "evaluation")
        task = run.get("task")
        episodes = evaluation.play(agent, task, seed, progress=True) if task.has_env else None
        shown = subject(run, name, current_metrics(run) or summarise(episodes), episodes)
        subjects.append(shown._replace(config=Run.open(name).config))
    path = (options.out or RUNS / REPORT).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_report(path, subjects)
    print(f"The report: {path}")


def _evaluate(options: argparse.Namespace) -> None:
    if options.video not in (None, _VIDEO):
        refuse_to_overwrite(options.video.expanduser(), "--video")
    if options.video and sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # it needs no display. MuJoCo reads it on import.
    from mirage_tl.envs.benchmark import BenchmarkTask
    from mirage_tl.evaluation.score import headline, summarise
    from mirage_tl.parts.values import seed_for, validated
    from mirage_tl.runs.api import default_device
    from mirage_tl.runs.config import Recipe

    validated(Recipe, {"seed": options.seed or 0})
    run, agent, evaluation = _scored(options, options.agent, default_device(options.backend))
    seed = seed_for(run.config["seed"], "evaluation") if options.seed is None else options.seed
    task = BenchmarkTask(id=options.env) if options.env else run.get("task")
    if not task.has_env:
        raise InputError(f"{options.agent} has no environment to be scored in: give --env")
    if options.video:
        from mirage_tl.evaluation.video import film

        film(agent, task, evaluation, seed, options.video.expanduser())
        print(f"The video: {options.video}", file=sys.stderr)
    metrics = summarise(evaluation.play(agent, task, seed, options.backend, progress=True))
    print(json.dumps(metrics, indent=2) if options.json else headline(metrics))


def _lightning(arguments: list[str]) -> None:
    _quieten_lightning()
    from mirage_tl.cli.fit import StageCLI

    StageCLI(arguments)


_TAKE_SETTINGS = {"run": _run, "collect": _collect, "graph": _graph, "sweep": _sweep}
