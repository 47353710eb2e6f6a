"""`mirage-tl fit`, `validate` and `test`: Lightning's own command line, over any stage."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from mirage_tl.errors import InputError
from mirage_tl.models.base import Model
from mirage_tl.parts.base import call
from mirage_tl.parts.classes import without_init_args
from mirage_tl.runs import migrations
from mirage_tl.runs.artifacts import FORMAT_VERSION, load_tensors
from mirage_tl.runs.config import PRESETS, add_to_path, load_config, with_section
from mirage_tl.runs.folders import RUNS, describe
from mirage_tl.runs.pipeline import run_pipeline, save
from mirage_tl.runs.run import SHIPPED, Run
from mirage_tl.runs.training import TRAINER_DEFAULTS, Checkpointer, Stopwatch, check_precision


def _source(path: str, trust: bool) -> Run:
    """A run, a preset, or a dataset, which is first copied into a run folder of its own."""
    if any(
        (root / path).expanduser().joinpath("config.yaml").is_file() for root in (Path(), SHIPPED)
    ):
        return Run.open(path, trust)
    if path in PRESETS:
        return Run(RUNS / "nothing stored", load_config(path))
    config = load_config("umaze", changes={"data": path, "env": {"maze": None}})
    RUNS.mkdir(exist_ok=True)
    with FileLock(RUNS / ".data.lock"):  # every rank comes this way
        return run_pipeline(config, name="data", until="trajectories")


class StageCLI(LightningCLI):
    """`fit` leaves a run folder among its logs: the new artifact, beside the earlier stages'."""

    model: Model

    def __init__(self, args: list[str]) -> None:
        add_to_path([Path(each).parent.resolve() for each in args if each.endswith(".yaml")])
        super().__init__(
            Model,
            subclass_mode_model=True,
            args=[each.replace("--model.config.", "--model.") for each in args],
            parser_kwargs={"parser_mode": "omegaconf+", "prog": "mirage-tl"},
            trainer_defaults=TRAINER_DEFAULTS | {"callbacks": [Checkpointer()]},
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
        parser.add_lightning_class_args(Model, "model", subclass_mode=True)
        parser.add_argument(
            "--data.path", required=True, help="a run folder, a dataset or a preset"
        )
        parser.add_argument("--trust", action="store_true", help="the run may import its classes")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings override the command line's, silently."""

    def _add_configure_optimizers_method_to_model(self, subcommand: str | None) -> None:
        """A user's optimiser needs the weights, so this is where the module gets its inputs."""
        stage, settings = self.model.stage, self.config[subcommand]
        source = _source(settings.data.path, settings.trust)
        description = without_init_args(settings.model.as_dict())
        if subcommand != "fit" and not settings.ckpt_path:  # the module to score is the run's own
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
            settings.ckpt_path = self.config_init[subcommand].ckpt_path = self._checked(
                str(settings.ckpt_path)
            )
        super()._add_configure_optimizers_method_to_model(subcommand)

    def _checked(self, checkpoint: str) -> str:
        if checkpoint == "last":
            found = RUNS.glob("version_*/checkpoints/*.ckpt")
            checkpoint = str(max(found, key=lambda path: path.stat().st_mtime, default="last"))
        if not Path(checkpoint).is_file():
            raise InputError(f"{checkpoint}: no such checkpoint")
        try:
            self.model.load_state_dict(load_tensors(Path(checkpoint))["state_dict"])
        except (KeyError, TypeError, RuntimeError):
            raise InputError(
                f"{checkpoint} is not a checkpoint of the {self.model.stage} with these sizes"
            ) from None
        return checkpoint

    def before_fit(self) -> None:
        check_precision(self.trainer)
        self._stopwatch = Stopwatch()

    def after_fit(self) -> None:
        source, stage = self._run, self.model.stage
        if not self.trainer.is_global_zero or self._get(self.config, "trainer").fast_dev_run:
            return
        self.model.check_finite()
        run = Run(_free_folder(Path(self.trainer.log_dir or ".")), source.config)
        run.stored, run.specs = source.stored, source.specs
        for name in filter(source.has, source.stages):
            if source.stored and stage not in source.stored.closure(name):
                artifact = migrations.upgraded_artifact(source.stored, name)
                if name in source._tensors:
                    artifact.tensors, artifact.format = source._tensors[name], FORMAT_VERSION
                artifact.save(run.file(name))
        describe(run)
        save(run, stage, self.model, self.model.artifact_tensors(), self._stopwatch.seconds)
        print(f"The {stage} is saved in the run folder {run.folder}")


def _free_folder(log_dir: Path) -> Path:
    """A new folder under the log folder, which several fits may share."""
    for number in count():
        folder = log_dir / (f"run_{number}" if number else "run")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder
