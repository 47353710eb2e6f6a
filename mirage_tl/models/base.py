"""What the modules of all stages share: being built from inputs, logging, and the rate's decay."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from mirage_tl.data.modules import batches_done
from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError, MirageError
from mirage_tl.parts.base import Stage, arguments, call, parameters
from mirage_tl.parts.classes import describe, make
from mirage_tl.parts.values import BatchSize, Count, Fraction, Positive, Widths


class Model(Stage, LightningModule):
    """A stage that trains. It is an ordinary LightningModule, which `initialise` gives its sizes.

    A subclass supplies `build`, `datamodule` and `losses`. The first two, and `prepare`, ask for
    their inputs by name, as any stage's `build` does.
    """

    stage: ClassVar[str] = "model"  # the section of a run that `fit` takes it for
    log_every: ClassVar[int] = 25  # a run's default, in training batches
    training_only: ClassVar[tuple[str, ...]] = ()  # prefixes of weights that a run does not store
    validation_share: ClassVar[float] = 0.25  # of a run's training, between validations

    steps: Count = 1000
    """Optimiser steps."""
    batch_size: BatchSize = 256
    """Samples in each optimiser step, per device."""
    learning_rate: Positive = 2e-3
    """Adam's learning rate at the start."""
    final_learning_rate_ratio: Fraction = 0.03
    """The learning rate falls linearly to this share of its first value."""
    hidden: Widths = (128, 128)
    """Widths of the hidden layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_built = False
        self.base_rates: dict[Optimizer, Callable[[], float]] = {}

    def build(self, *args: Any, **kwargs: Any) -> None:
        """Makes the networks. It runs when a stored module is loaded too."""

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Sets what training starts from, such as the inputs' mean or another module's weights."""

    def datamodule(self, *args: Any, **kwargs: Any) -> LightningDataModule:
        """The data module that gives this module its batches, sized by its settings."""
        raise NotImplementedError

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """The `loss` to minimise, and whatever else is worth logging."""
        raise NotImplementedError

    def needs(self) -> dict[str, bool]:
        named = [parameters(each) for each in (self.build, self.prepare, self.datamodule)]
        needs = {name: any(each.get(name) for each in named) for own in named for name in own}
        return needs | {"specs": True}

    def initialise(self, **inputs: Any) -> Self:
        """Builds and prepares it, once. `specs` and `robot` follow from a `task` or `trajectories`.

        If this has not been called, training calls it with the data module's attributes.
        """
        if self.is_built:
            return self
        if task := inputs.get("task"):
            inputs = {"specs": task.specs, "robot": task.make_robot()} | inputs
        elif "trajectories" in inputs and "specs" not in inputs:
            data = inputs["trajectories"]
            inputs["specs"] = Specs.of(data, recorded_elsewhere=True, has_actions="action" in data)
        if "specs" not in inputs:
            raise InputError(f"the {self.stage} has no sizes: call its `initialise` first")
        self.resolve(call(self.defaults, inputs)).construct(inputs)
        call(self.prepare, inputs)
        return self

    def construct(self, inputs: Mapping[str, Any]) -> None:
        """Calls `build`, and keeps the `specs` and all else that a checkpoint can build it from."""
        self.specs: Specs = inputs["specs"]
        self._built_from = arguments(self.build, inputs)
        self.build(**self._built_from)
        self.is_built = True
        self.save_hyperparameters(_plain(self.arguments | self.resolved))

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        names = {"task", "trajectories", "encoder", *self.needs()}
        self.initialise(**{name: getattr(data, name) for name in names if hasattr(data, name)})

    def artifact_tensors(self) -> dict[str, Tensor]:
        """What a run stores of it."""
        return {k: v for k, v in self.state_dict().items() if not k.startswith(self.training_only)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Takes back what `artifact_tensors` gave."""
        unsaved = {k: v for k, v in self.state_dict().items() if k.startswith(self.training_only)}
        self.load_state_dict(unsaved | tensors)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_finite()
        robot = describe(self._built_from.get("robot"))
        inputs = {"specs": self.specs.model_dump(), "robot": robot}
        checkpoint["inputs"] = _plain(self._built_from) | inputs

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self.is_built:  # as under `load_from_checkpoint`
            inputs = checkpoint["inputs"] | {"specs": Specs(**checkpoint["inputs"]["specs"])}
            if inputs["robot"]:
                inputs["robot"] = make(inputs["robot"], Robot, "robot")
                inputs["robot"].specs = inputs["specs"]
            self.construct(inputs)

    def check_finite(self) -> None:
        if not all(weights.isfinite().all() for weights in self.parameters()):
            raise MirageError(
                f"the {self.stage}'s weights are no longer finite: lower {self.stage}.learning_rate"
            )

    @property
    def env_steps(self) -> int:
        """The environment steps that training has taken."""
        return 0

    @property
    def batches_done(self) -> int:
        return batches_done(self.trainer)

    @property
    def progress(self) -> float:
        """The share of training that is done, by whichever of the trainer's limits is nearest."""
        trainer = self.trainer
        by_batches = self.batches_done / (trainer.num_training_batches * (trainer.max_epochs or 1))
        return min(1.0, max(0.0, by_batches, trainer.global_step / trainer.max_steps))

    def scheduled(self, first: float, last: float) -> float:
        """A value that moves linearly over the course of training."""
        return first + (last - first) * self.progress

    def decaying(self, optimiser: Optimizer, boost: Callable[[], float] = lambda: 1.0) -> Optimizer:
        """Has `LinearDecay` lower this optimiser's present rate, times any `boost`."""
        rate = optimiser.defaults["lr"]
        self.base_rates[optimiser] = lambda: rate * boost()
        return optimiser

    def configure_optimizers(self) -> Any:
        return self.decaying(torch.optim.Adam(trainable(self), self.learning_rate, fused=True))

    def configure_callbacks(self) -> list[Callback]:
        return [LinearDecay()]

    def _logged_loss(self, batch: Any, prefix: str) -> Tensor:
        if isinstance(batch, dict):  # as an ordinary `DataLoader` collates its samples
            batch = TensorDict(batch).auto_batch_size_(1)
        losses, every = self.losses(batch), self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        # Lightning's `log` costs as much as a small model's step, even if nothing is written.
        written = self.trainer.is_last_batch or (every and (self.global_step + 1) % every == 0)
        if written or not self.training:
            self.log_dict(
                {f"{prefix}/{name}": value for name, value in losses.items()},
                batch_size=len(batch),
                sync_dist=not self.training,
            )
        return losses["loss"]

    def training_step(self, batch: TensorDict) -> Tensor | None:
        return self._logged_loss(batch, "train")

    def validation_step(self, batch: TensorDict) -> None:
        self._logged_loss(batch, "val")

    def test_step(self, batch: TensorDict) -> None:
        self._logged_loss(batch, "test")


class LinearDecay(Callback):
    """Lowers the rates of a `Model`'s own optimisers. A user's, or one with a scheduler, is left.

    The rate is set at every step, so that a checkpoint's never overrides a changed setting.
    """

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        decay = pl_module.scheduled(1, pl_module.final_learning_rate_ratio)
        scheduled = [each.scheduler.optimizer for each in trainer.lr_scheduler_configs]
        for optimiser, rate in pl_module.base_rates.items():
            if optimiser not in scheduled:
                optimiser.param_groups[0]["lr"] = rate() * decay


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a checkpoint can hold and still be read without running any code."""

    def is_plain(value: Any) -> bool:
        if type(value) in (list, tuple):
            return all(map(is_plain, value))
        return value is None or isinstance(value, str | int | float)

    return {name: value for name, value in values.items() if is_plain(value)}


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [each for each in module.parameters() if each.requires_grad]
