"""`mirage-tl fit`, `validate` and `test`: Lightning's own command line, over any stage."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from mirage_tl.artifacts import copy_file, load_tensors
from mirage_tl.data.module import RunData
from mirage_tl.data_commands import as_run
from mirage_tl.errors import InputError
from mirage_tl.models.base import StageModule
from mirage_tl.runs import STAGES, Run
from mirage_tl.training import (
    TRAINER_DEFAULTS,
    Checkpointer,
    Stopwatch,
    check_precision,
    save_module,
)


class StageCLI(LightningCLI):
    """`fit` leaves a run folder among its logs: the new artifact, beside the earlier stages'."""

    model: StageModule
    datamodule: RunData

    def __init__(self, args: list[str] | None = None) -> None:
        super().__init__(
            StageModule,
            RunData,
            subclass_mode_model=True,
            args=args,
            parser_kwargs={"parser_mode": "omegaconf+", "prog": "mirage-tl"},
            trainer_defaults=TRAINER_DEFAULTS | {"callbacks": [Checkpointer()]},
            seed_everything_default=0,
            save_config_kwargs={"config_filename": "lightning.yaml", "overwrite": True},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # the modules save their own settings
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        commands = LightningCLI.subcommands()
        return {name: commands[name] for name in ("fit", "validate", "test")}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.sizes", "model.init_args.sizes", apply_on="instantiate")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings override the command line's, silently."""

    def before_instantiate_classes(self) -> None:
        data = self._get(self.config, "data")
        data.path = as_run(data.path)

    def after_instantiate_classes(self) -> None:
        check_precision(self.trainer)
        run, module = self.datamodule.run, self.model
        for stage in STAGES[module.stage][1]:
            if run.has(stage):
                run.load(stage)  # refuses artifacts that do not belong together
        if checkpoint := self._get(self.config, "ckpt_path"):
            if not Path(checkpoint).is_file():
                raise InputError(f"{checkpoint}: no such checkpoint")
            stored = load_tensors(Path(checkpoint))
            module.attach(run)
            try:
                module.load_state_dict(stored["state_dict"])
            except (KeyError, TypeError, RuntimeError):
                raise InputError(
                    f"{checkpoint} is not a checkpoint of the {module.stage} with these sizes"
                ) from None
        elif self.subcommand != "fit":  # the module to score is then the run's own
            self.model = type(module).from_run(run)

    def before_fit(self) -> None:
        self._run_config = self.datamodule.run.config.with_stage(
            self.model.stage, self.model.config
        )
        self._stopwatch = Stopwatch()

    def after_fit(self) -> None:
        log_dir, stage, source = self.trainer.log_dir, self.model.stage, self.datamodule.run
        if not self.trainer.is_global_zero or self._get(self.config, "trainer").fast_dev_run:
            return
        folder = _free_folder(Path(log_dir or "."))
        run = Run(folder, self._run_config)
        earlier = list(STAGES)[: list(STAGES).index(stage)]
        for name in filter(source.has, earlier):
            copy_file(source.files[name], run.files[name])
        run.describe()
        save_module(run, self.model, self._stopwatch.seconds)
        print(f"The {stage} is saved in the run folder {folder}")


def _free_folder(log_dir: Path) -> Path:
    """A new folder under the log folder, which several fits may share."""
    for number in count():
        folder = log_dir / (f"run_{number}" if number else "run")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder
