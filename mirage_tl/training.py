"""Lightning's `Trainer`, set up for the stages of a run."""

import inspect
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from pydantic import TypeAdapter, ValidationError

from mirage_tl import ranks
from mirage_tl.artifacts import load_tensors
from mirage_tl.data.module import RunData
from mirage_tl.errors import InputError, suggestion
from mirage_tl.models.base import StageModule
from mirage_tl.runs import Run

# MPS has no float64, which the normalisers sum in, and neither back end runs on it.
TRAINER_DEFAULTS: dict[str, Any] = {
    "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
    "devices": 1,
    "max_epochs": 1,
    "log_every_n_steps": 5,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
# The run decides these. Steps and clipping are settings of each stage.
_RESERVED = {"logger", "callbacks", "plugins", "default_root_dir", "enable_checkpointing"}
_RESERVED |= {"gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches"}
_RESERVED |= {"max_epochs", "min_epochs", "barebones", "fast_dev_run", "overfit_batches"}
_CHECKPOINT_SECONDS = 15.0
_QUICK_SAVE_SECONDS = 0.3


def check_trainer_flags(flags: dict[str, Any]) -> Strategy:
    """Refuses flags that a run cannot use. Returns the strategy that they choose."""
    known = inspect.signature(Trainer.__init__).parameters.keys() - {"self"}
    for name, value in flags.items():
        if name not in known:
            raise InputError(f"unknown setting trainer.{name}: {suggestion(name, known)}")
        if name in _RESERVED:
            raise InputError(f"trainer.{name} is set by `run`: it can be changed only for `fit`")
        try:
            annotation = inspect.signature(Trainer.__init__).parameters[name].annotation
            TypeAdapter(annotation, config={"arbitrary_types_allowed": True}).validate_python(
                value, strict=True
            )
        except ValidationError:
            raise InputError(f"trainer.{name}={value!r}: that is not a value of its type") from None
    try:
        trainer = Trainer(**TRAINER_DEFAULTS | flags, logger=False)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"trainer: {error}") from None
    if flags.get("strategy", "auto") not in ("auto", "ddp"):
        raise InputError(f"trainer.strategy={flags['strategy']}: `run` takes only auto or ddp")
    check_precision(trainer)
    return trainer.strategy


def check_precision(trainer: Trainer) -> None:
    """Environments and artifacts are float32, and PPO clips gradients that must not be scaled."""
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise InputError(f"trainer.precision={trainer.precision}: use 32 or bf16-mixed")


class _StageProgress(TQDMProgressBar):
    """A bar under the stage's name."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        self.train_progress_bar.set_description(pl_module.stage)

    def init_train_tqdm(self) -> Tqdm:
        """On standard error like the other stages' bars, which leaves the output to the score."""
        return Tqdm(dynamic_ncols=True, smoothing=0, bar_format=self.BAR_FORMAT)

    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(disable=True)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return dict(trainer.progress_bar_metrics)


class Stopwatch(Callback):
    """The time spent on a stage, that before a resume included."""

    def __init__(self) -> None:
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._start -= state_dict["seconds"]


class Checkpointer(Callback):
    """Keeps one recent checkpoint, to resume from: by default `recent.ckpt` among the logs.

    `ModelCheckpoint` ignores its time interval under manual optimisation, which PPO uses.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._due = time.monotonic() + _CHECKPOINT_SECONDS

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        due = (start := time.monotonic()) > self._due or trainer.received_sigterm
        if trainer.strategy.broadcast(due) and not trainer.is_last_batch:
            path = self._path or Path(trainer.log_dir or ".", "checkpoints", "recent.ckpt")
            partial = path.with_suffix(".partial")
            trainer.save_checkpoint(partial)
            if trainer.is_global_zero:
                partial.replace(path)
            # A replay buffer is slow to write, so its checkpoints are rarer.
            spent = time.monotonic() - start
            self._due = start + spent + _CHECKPOINT_SECONDS * max(1, spent / _QUICK_SAVE_SECONDS)


def save_module(run: Run, module: StageModule, seconds: float) -> None:
    module.check_finite()
    run.save(module.stage, module.artifact_tensors(), seconds, module.env_steps)


def _check_checkpoint(path: Path) -> None:
    try:
        load_tensors(path)
    except InputError as error:
        raise InputError(f"{error}: delete it to start this stage again") from None


def train_stage(run: Run, module_type: type[StageModule]) -> None:
    """Trains a module and saves it in the run, going on from its checkpoint if it has one."""
    stage, stopwatch = module_type.stage, Stopwatch()
    module = module_type(getattr(run.config, stage), run.sizes)
    checkpoint = run.checkpoint(stage)
    callbacks = [stopwatch, Checkpointer(checkpoint)]
    online, share = not module.automatic_optimization, module.validation_share
    validation = {"val_check_interval": share} if share else {"limit_val_batches": 0}
    flags = TRAINER_DEFAULTS | validation | {"log_every_n_steps": module.log_every}
    flags |= run.config.trainer
    if flags.get("enable_progress_bar") is not False:
        callbacks.append(_StageProgress(refresh_rate=1 if online else 25))
    logger = TensorBoardLogger(run.logs(stage), name="", version="", default_hp_metric=False)
    trainer = Trainer(**flags, logger=logger, callbacks=callbacks, enable_checkpointing=False)
    data = RunData(str(run.folder))
    data.run = run  # it has the trajectories in memory already
    resume = checkpoint if checkpoint.is_file() else None
    if resume:
        ranks.on_first(lambda: _check_checkpoint(checkpoint))
    with suppress(SIGTERMException):  # it would end the process as if all had gone well
        trainer.fit(module, data, ckpt_path=resume, weights_only=True)
        ranks.on_first(lambda: save_module(run, module, stopwatch.seconds))
        ranks.on_first(lambda: checkpoint.unlink(missing_ok=True))
    if trainer.received_sigterm:
        raise SystemExit(128 + signal.SIGTERM)
