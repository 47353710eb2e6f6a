"""`mirage-tl fit`, `validate` and `test`: Lightning's own command line, over any stage."""

from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock
from jsonargparse import set_parsing_settings
from lightning import seed_everything
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from mirage_tl.errors import InputError
from mirage_tl.files import digest
from mirage_tl.models.base import Model
from mirage_tl.parts.base import call
from mirage_tl.parts.classes import without_init_args
from mirage_tl.runs import migrations
from mirage_tl.runs.artifacts import FORMAT_VERSION, load_tensors
from mirage_tl.runs.config import PRESETS, add_to_path, foreign_in, load_config, with_section
from mirage_tl.runs.folders import RUNS, describe
from mirage_tl.runs.pipeline import run_pipeline, save
from mirage_tl.runs.run import SHIPPED, Run
from mirage_tl.runs.training import (
    TRAINER_DEFAULTS,
    Checkpointer,
    Stopwatch,
    check_arithmetic,
    with_defaults,
)


def _source(path: str, maze: str | None, trust: bool) -> Run:
    """A run, a preset, or a dataset, which is first copied into a run folder of its own."""
    if (Path(path).expanduser() / "config.yaml").is_file() or (
        SHIPPED / path / "config.yaml"
    ).is_file():
        if maze:
            raise InputError(f"--maze is for a dataset or a preset, and {path} is a run")
        run = Run.open(path, trust)
        run.require_trust(foreign_in(run.config))
        return run
    if path in PRESETS:
        changes = {"env": {"maze": maze}} if maze else {}
        return Run(RUNS / "nothing stored", load_config(path, changes=changes))
    config = load_config("umaze", changes={"data": path, "env": {"maze": maze}})
    RUNS.mkdir(exist_ok=True)
    with FileLock(RUNS / ".data.lock"):  # every rank comes this way
        return run_pipeline(config, name="data", until="trajectories")


class StageCLI(LightningCLI):
    """`fit` leaves a run folder among its logs: the new artifact, beside the earlier stages'."""

    model: Model

    def __init__(self, args: list[str]) -> None:
        add_to_path([Path(each).parent.resolve() for each in args if each.endswith(".yaml")])
        if any("help" in each for each in args):  # it is slow, and only help shows them
            set_parsing_settings(docstring_parse_attribute_docstrings=True)
        self._checkpointer, self._command = Checkpointer(), args
        super().__init__(
            Model,
            subclass_mode_model=True,
            args=[each.replace("--model.config.", "--model.") for each in args],
            parser_kwargs={"parser_mode": "omegaconf+", "prog": "mirage-tl"},
            trainer_defaults={"callbacks": [self._checkpointer]},
            seed_everything_default=0,
            save_config_kwargs={"config_filename": "lightning.yaml", "overwrite": True},
            load_from_checkpoint_support=False,  # the modules save their own settings
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        commands = LightningCLI.subcommands()
        return {name: commands[name] for name in ("fit", "validate", "test")}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{k}": v for k, v in TRAINER_DEFAULTS.items()})
        parser.set_defaults({"trainer.devices": "default"})  # `with_defaults` chooses them
        parser.add_lightning_class_args(Model, "model", subclass_mode=True)
        parser.add_argument(
            "--data.path", required=True, help="a run folder, a dataset or a preset"
        )
        parser.add_argument("--maze", help="the maze that a dataset was recorded in")
        parser.add_argument("--trust", action="store_true", help="the run may import its classes")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings override the command line's, silently."""

    def before_instantiate_classes(self) -> None:
        settings = self.config[self.subcommand]
        if settings.get("lr_scheduler") and not settings.get("optimizer"):
            raise InputError("--lr_scheduler needs an --optimizer, such as Adam")
        flags = settings.trainer
        asked = {name: flags[name] for name in ("accelerator", "strategy", "num_nodes")}
        chosen = with_defaults(
            asked | ({} if flags.devices == "default" else {"devices": flags.devices})
        )
        flags.accelerator, flags.devices = chosen["accelerator"], chosen["devices"]
        if SLURMEnvironment.detect() and flags.default_root_dir is None:
            # After a requeue, Lightning resumes from whatever checkpoint it finds in this folder.
            job = f"job-{SLURMEnvironment.job_id()}-{digest(self._command)[:8]}"
            flags.default_root_dir = str(RUNS / job)

    def _add_configure_optimizers_method_to_model(self, subcommand: str | None) -> None:
        """A user's optimiser needs the weights, so this is where the module gets its inputs."""
        stage, settings = self.model.stage, self.config[subcommand]
        source = _source(settings.data.path, settings.maze, settings.trust)
        if settings.seed_everything is not False:  # copying a dataset has seeded its own stage
            seed_everything(settings.seed_everything, verbose=False)
        description = without_init_args(settings.model.as_dict())
        if subcommand != "fit" and not settings.ckpt_path:  # the module to score is the run's own
            if not source.has(stage):
                raise InputError(
                    f"{settings.data.path} has no {stage}.pt, since a run trains only what its "
                    f"agent uses. To train it: mirage-tl run {settings.data.path} --until {stage}"
                )
            self.model, description = source.final().get(stage), source.config[stage]
        self._run = run = source.having(parts={stage: self.model})
        run.config = with_section(source.config, stage, description)
        self.model.resolve(run.ask(self.model.defaults))
        run.ask(self.model.check)
        if stage == "policy" and source.has("feedback") and not source.get("policy_end_to_end"):
            run._tensors = {"imagination": source.tensors("feedback")}  # the run's latest graph
        inputs = run.inputs(stage)
        self.datamodule = call(self.model.initialise(**inputs).datamodule, inputs)
        if settings.ckpt_path:
            path = self._checkpoint(str(settings.ckpt_path))
            settings.ckpt_path = self.config_init[subcommand].ckpt_path = str(path)
        super()._add_configure_optimizers_method_to_model(subcommand)

    def _checkpoint(self, name: str) -> Path:
        """The one that is named. `last` is the newest that an earlier `fit` left of this module."""
        if name != "last":
            if not Path(name).is_file():
                raise InputError(f"{name}: no such checkpoint")
            found = [Path(name)]
        else:
            root = Path(self._get(self.config, "trainer").default_root_dir or ".")
            found = list(root.glob("lightning_logs/**/version_*/checkpoints/*.ckpt"))
        for path in sorted(found, key=lambda path: -path.stat().st_mtime):
            with suppress(KeyError, TypeError, RuntimeError):
                self.model.load_state_dict(load_tensors(path)["state_dict"])
                return path
        raise InputError(f"{name} is not a checkpoint of the {self.model.stage} with these sizes")

    def fit(self, **arguments: Any) -> None:
        check_arithmetic(self.trainer)
        stopwatch = Stopwatch()
        self._checkpointer.fit(self.trainer, **arguments)
        self.model.check_finite()
        folder = Path(self.trainer.log_dir or ".")  # every rank must ask for it
        if self.trainer.is_global_zero and not self._get(self.config, "trainer").fast_dev_run:
            self._save(_free_folder(folder), stopwatch.seconds)

    def _save(self, folder: Path, seconds: float) -> None:
        """The new artifact, beside those of the source's that do not follow from the old one."""
        source, stage = self._run, self.model.stage
        run = Run(folder, source.config)
        run.stored, run.specs = source.stored, source.specs
        describe(run, source.part("task"))
        for name in filter(source.has, source.stages):
            if source.stored and stage not in source.stored.closure(name):
                artifact = migrations.upgraded_artifact(source.stored, name)
                if name in source._tensors:
                    artifact.tensors, artifact.format = source._tensors[name], FORMAT_VERSION
                artifact.save(run.file(name))
        save(run, stage, self.model, self.model.artifact_tensors(), seconds)
        print(f"The {stage} is saved in the run folder {run.folder}")


def _free_folder(log_dir: Path) -> Path:
    """A new folder under the log folder, which several fits may share."""
    for number in count():
        folder = log_dir / (f"run_{number}" if number else "run")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder
