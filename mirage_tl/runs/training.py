"""Lightning's `Trainer`, set up for the stages of a run."""

import inspect
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from pydantic import TypeAdapter, ValidationError

from mirage_tl.errors import InputError, suggestion
from mirage_tl.models.base import Model
from mirage_tl.parts.base import parameters
from mirage_tl.parts.classes import import_class, make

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
_RESERVED = {"plugins", "default_root_dir", "enable_checkpointing"}
_RESERVED |= {"gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches"}
_RESERVED |= {"max_epochs", "min_epochs", "barebones", "fast_dev_run", "overfit_batches"}
_COSMETIC = ("enable_progress_bar", "log_every_n_steps", "logger")
_CHECKPOINT_SECONDS = 15.0
_QUICK_SAVE_SECONDS = 0.3


def flags_that_matter(flags: dict[str, Any]) -> dict[str, Any]:
    """Those that can change a result."""
    return {name: value for name, value in flags.items() if name not in _COSMETIC}


def _instances(flags: dict[str, Any], flag: str, stage: str, logs: Path) -> list[Any]:
    """A stage's own loggers or callbacks. Lightning's may go by their bare names."""
    base, home = (Logger, "loggers") if flag == "logger" else (Callback, "callbacks")
    named, made = flags.get(flag) or [], []
    for each in named if isinstance(named, list) else [named]:
        if isinstance(each, str | dict):
            each = {"class_path": each} if isinstance(each, str) else dict(each)
            if "." not in each.setdefault("class_path", ""):
                each["class_path"] = f"lightning.pytorch.{home}.{each['class_path']}"
            takes = parameters(import_class(each["class_path"], base))
            # A service such as W&B keeps one run for all the stages, so their names must differ.
            defaults = {"save_dir": str(logs)} | ({"prefix": stage} if "project" in takes else {})
            each = make(
                {k: v for k, v in defaults.items() if k in takes} | each, base, f"trainer.{flag}"
            )
        made.append(each)
    return [each for each in made if each is not True]


def check_trainer_flags(flags: dict[str, Any], several: bool = False) -> Strategy:
    """Refuses flags that a run cannot use. Returns the strategy that they choose."""
    for flag in ("logger", "callbacks"):
        _instances(flags, flag, "", Path())
    flags = {name: value for name, value in flags.items() if name not in ("logger", "callbacks")}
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
    if trainer.strategy.launcher is not None and not several:
        raise InputError("only `run` and `fit` take several devices: set trainer.devices=1")
    check_precision(trainer)
    return trainer.strategy


def check_precision(trainer: Trainer) -> None:
    """Environments and artifacts are float32, and PPO clips gradients that must not be scaled."""
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise InputError(f"trainer.precision={trainer.precision}: use 32 or bf16-mixed")


class _StageProgress(TQDMProgressBar):
    """A bar under the stage's name."""

    stage = ""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        self.train_progress_bar.set_description(self.stage)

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

    def __init__(self, path: Path | None = None, key: str = "") -> None:
        self._path, self._key = path, key
        self._due = time.monotonic() + _CHECKPOINT_SECONDS

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["key"] = self._key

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


def train(
    module: Model,
    data: LightningDataModule,
    stage: str,
    flags: dict[str, Any],
    logs: Path,
    checkpoint: Path,
    key: str,
    stopwatch: Stopwatch,
) -> None:
    """Trains a stage's module under a run's trainer flags, from its checkpoint if it has one."""
    callbacks = [
        stopwatch,
        Checkpointer(checkpoint, key),
        *_instances(flags, "callbacks", stage, logs),
    ]
    loggers = _instances(flags, "logger", stage, logs)
    if flags.get("logger") is not False:  # the report's curves come from this one
        loggers.insert(0, TensorBoardLogger(logs, name="", version="", default_hp_metric=False))
    if flags.get("enable_progress_bar") is not False:
        callbacks.append(
            bar := _StageProgress(refresh_rate=25 if module.automatic_optimization else 1)
        )
        bar.stage = stage
    share = module.validation_share
    validation = {"val_check_interval": share} if share else {"limit_val_batches": 0}
    flags = TRAINER_DEFAULTS | validation | {"log_every_n_steps": module.log_every} | flags
    flags |= {"logger": loggers or False, "callbacks": callbacks, "default_root_dir": logs}
    trainer = Trainer(
        **flags, enable_checkpointing=any(isinstance(c, Checkpoint) for c in callbacks)
    )
    with suppress(SIGTERMException):  # it would end the process as if all had gone well
        trainer.fit(
            module, data, ckpt_path=checkpoint if checkpoint.is_file() else None, weights_only=True
        )
    if trainer.received_sigterm:
        raise SystemExit(128 + signal.SIGTERM)
    module.check_finite()
