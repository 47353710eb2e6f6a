"""Lightning's `Trainer`, set up for the stages of a run."""

import inspect
import os
import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.strategies import Strategy
from pydantic import TypeAdapter, ValidationError

from mirage_tl.errors import InputError, suggestion
from mirage_tl.models.base import Model
from mirage_tl.parts.base import parameters
from mirage_tl.parts.classes import import_class, make
from mirage_tl.runs import ranks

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
# These change where a stage runs or what it reports, and not what it learns.
_COSMETIC = {"accelerator", "strategy", "enable_progress_bar", "enable_model_summary", "profiler"}
_COSMETIC |= {"log_every_n_steps", "logger"}
_ONLOOKERS = ("Checkpoint", "Monitor", "ProgressBar", "ModelSummary")  # of Lightning's callbacks
_KINDS: dict[str, tuple[type, str]] = {
    "logger": (Logger, "lightning.pytorch.loggers"),
    "callbacks": (Callback, "lightning.pytorch.callbacks"),
}
_CHECKPOINT_SECONDS = 15.0
_QUICK_SAVE_SECONDS = 0.3


def with_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags over ours. Those that ask a cluster for several processes get all that it gave."""
    chosen = {name: value for name, value in flags.items() if value != "auto" or name == "devices"}
    tasks = os.environ.get("SLURM_NTASKS") or os.environ.get("WORLD_SIZE")
    if tasks and chosen.get("devices") is None and ("strategy" in chosen or _nodes(chosen) > 1):
        chosen["devices"] = max(1, int(tasks) // _nodes(chosen))
    return TRAINER_DEFAULTS | {name: value for name, value in chosen.items() if value is not None}


def _nodes(flags: dict[str, Any]) -> int:
    return max(1, flags.get("num_nodes", 1))


def flags_that_matter(flags: dict[str, Any]) -> dict[str, Any]:
    """Those that can change a result."""
    callbacks = [
        each
        for each in _described(flags, "callbacks")
        if not (
            each["class_path"].startswith("lightning.") and each["class_path"].endswith(_ONLOOKERS)
        )
    ]
    return {
        name: value
        for name, value in (flags | {"callbacks": callbacks or None}).items()
        if name not in _COSMETIC and value != TRAINER_DEFAULTS.get(name)
    }


def named_classes(flags: dict[str, Any]) -> list[str]:
    """The loggers and callbacks that the flags would import."""
    return [each["class_path"] for flag in _KINDS for each in _described(flags, flag)]


def _described(flags: dict[str, Any], flag: str) -> list[Any]:
    """Each logger or callback as a description or an instance. Lightning's may go by bare names."""
    named, found = flags.get(flag) or [], []
    for each in named if isinstance(named, list) else [named]:
        each = {"class_path": each} if isinstance(each, str) else each
        if isinstance(each, dict):
            path = str(each.get("class_path"))
            each = each | {"class_path": path if "." in path else f"{_KINDS[flag][1]}.{path}"}
        elif each is True:
            continue
        elif not isinstance(each, _KINDS[flag][0]):
            raise InputError(f"trainer.{flag} takes a class or a list of classes, not {each!r}")
        found.append(each)
    return found


def _instances(flags: dict[str, Any], flag: str, stage: str, logs: Path) -> list[Any]:
    """A stage's own loggers or callbacks."""
    base, made = _KINDS[flag][0], []
    for each in _described(flags, flag):
        if isinstance(each, dict):
            takes = parameters(import_class(each["class_path"], base))
            # A service such as W&B keeps one run for all the stages, so their names must differ.
            defaults = {"save_dir": str(logs)} | ({"prefix": stage} if "project" in takes else {})
            settings = {name: value for name, value in defaults.items() if name in takes} | each
            try:
                each = make(settings, base, f"trainer.{flag}")
            except (ImportError, MisconfigurationException, TypeError) as error:
                raise InputError(f"trainer.{flag}: {error}") from None
        made.append(each)
    return made


def check_trainer_flags(flags: dict[str, Any], several: bool = False) -> Strategy:
    """Refuses flags that a run cannot use. Returns the strategy that they choose."""
    for flag in _KINDS:
        _instances(flags, flag, "", Path())
    flags = {name: value for name, value in flags.items() if name not in _KINDS}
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
        trainer = Trainer(**with_defaults(flags), logger=False)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"trainer: {error}") from None
    if flags.get("strategy", "auto") not in ("auto", "ddp"):
        raise InputError(f"trainer.strategy={flags['strategy']}: `run` takes only auto or ddp")
    if trainer.strategy.launcher is not None and not several:
        raise InputError("only `run` and `fit` take several devices: set trainer.devices=1")
    check_arithmetic(trainer)
    return trainer.strategy


def check_arithmetic(trainer: Trainer) -> None:
    """Environments and artifacts are float32, and PPO clips gradients that must not be scaled."""
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise InputError(f"trainer.precision={trainer.precision}: use 32 or bf16-mixed")
    if isinstance(trainer.accelerator, MPSAccelerator):
        raise InputError("Apple's GPU has no float64, which training needs: use the cpu")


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
        self._path, self._key, self._is_stopping = path, key, False
        self._due = time.monotonic() + _CHECKPOINT_SECONDS

    def fit(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """`trainer.fit`. SIGTERM to any process ends all after their batch, with a checkpoint."""
        # Lightning's handler broadcasts, which breaks whichever collective the ranks are in.
        trainer._signal_connector._sigterm_notifier_fn = self._stop  # type: ignore[method-assign]
        with ranks.handling(signal.SIGTERM, self._stop):
            trainer.fit(*args, **kwargs)

    def _stop(self, *_: Any, **__: Any) -> None:
        self._is_stopping = True

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["key"] = self._key

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        is_stopping = _in_any_process(trainer, self._is_stopping)
        is_due = _in_any_process(trainer, time.monotonic() > self._due)
        if (is_stopping or is_due) and not trainer.is_last_batch:
            self._save(trainer)
        if is_stopping:
            _exit(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if _in_any_process(trainer, self._is_stopping):
            _exit(trainer)

    def _save(self, trainer: Trainer) -> None:
        start = time.monotonic()
        path = self._path or Path(trainer.log_dir or ".", "checkpoints", "recent.ckpt")
        trainer.save_checkpoint(partial := path.with_suffix(".partial"))
        if trainer.is_global_zero:
            partial.replace(path)
        # A replay buffer is slow to write, so its checkpoints are rarer.
        spent = time.monotonic() - start
        self._due = start + spent + _CHECKPOINT_SECONDS * max(1, spent / _QUICK_SAVE_SECONDS)


def _in_any_process(trainer: Trainer, is_so: bool) -> bool:
    return trainer.strategy.reduce_boolean_decision(is_so, all=False)


def _exit(trainer: Trainer) -> None:
    """The first process gives the status. If another failed, the launcher would kill the rest."""
    trainer.strategy.barrier()
    raise SystemExit(128 + signal.SIGTERM if trainer.is_global_zero else 0)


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
    checkpointer = Checkpointer(checkpoint, key)
    callbacks = [stopwatch, checkpointer, *_instances(flags, "callbacks", stage, logs)]
    loggers = _instances(flags, "logger", stage, logs)
    if flags.get("logger") is not False:  # the report's curves come from this one
        loggers.insert(0, TensorBoardLogger(logs, name="", version="", default_hp_metric=False))
    has_bar = any(isinstance(each, ProgressBar) for each in callbacks)
    if flags.get("enable_progress_bar") is not False and not has_bar:
        bar = _StageProgress(refresh_rate=25 if module.automatic_optimization else 1)
        bar.stage = stage
        callbacks.append(bar)
    share = module.validation_share
    validation = {"val_check_interval": share} if share else {"limit_val_batches": 0}
    flags = with_defaults(validation | {"log_every_n_steps": module.log_every} | flags)
    flags |= {"logger": loggers or False, "callbacks": callbacks, "default_root_dir": logs}
    flags["enable_checkpointing"] = any(isinstance(each, Checkpoint) for each in callbacks)
    resumed = checkpoint if checkpoint.is_file() else None
    checkpointer.fit(Trainer(**flags), module, data, ckpt_path=resumed, weights_only=True)
    module.check_finite()
