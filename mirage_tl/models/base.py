"""What the modules of all stages share: schedules, logging, and loading from a run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from lightning import LightningModule
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.config import TrainingConfig
from mirage_tl.errors import InputError, MirageError
from mirage_tl.runs import Run
from mirage_tl.settings import validated

Sampler = Callable[[], TensorDict]


class StageModule(LightningModule, ABC):
    """A stage supplies `sampler`, which says what it learns from, and `losses`."""

    stage: ClassVar[str]  # names its artifact, and its section of a run's config
    config_type: ClassVar[type[TrainingConfig]]
    config: TrainingConfig
    log_every = 25  # training batches
    validation_batches = 8
    validation_share = 0.25  # of a run's training, between validations

    def __init__(self, config: TrainingConfig, sizes: dict[str, int]) -> None:
        super().__init__()
        self.config = validated(self.config_type, config)
        self.sizes = sizes
        # Plain values, so that checkpoints load with weights_only=True.
        self.save_hyperparameters({"config": self.config.model_dump(), "sizes": sizes})

    @classmethod
    def from_run(cls, source: "str | Run") -> Self:
        """The trained module of a run folder or a shipped agent, frozen."""
        run = Run.open(source)
        artifact = run.load(cls.stage)
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random stream alone
            module = cls(artifact.settings[cls.stage], run.sizes)
            module.attach(run)
        try:
            module.restore(run, artifact.tensors)
        except RuntimeError:
            raise InputError(
                f"{run.files[cls.stage]} does not have the sizes in the run's config.yaml"
            ) from None
        return module.requires_grad_(False).eval()

    def attach(self, run: Run) -> None:
        """Builds any parts that are shaped by the run's earlier stages."""

    def artifact_tensors(self) -> dict[str, Tensor]:
        return self.state_dict()

    def restore(self, run: Run, tensors: dict[str, Tensor]) -> None:
        """Takes back what `artifact_tensors` gave."""
        self.load_state_dict(tensors)

    def prepare(self, run: Run) -> None:
        """Takes what it needs from the run before the first training step."""

    @abstractmethod
    def sampler(self, run: Run, validation: bool) -> Sampler:
        """A function that draws a batch on the module's device."""

    @abstractmethod
    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """The `loss` to minimise, and whatever else is worth logging."""

    def _logged_loss(self, batch: TensorDict, prefix: str) -> Tensor:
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

    @property
    def training_batches(self) -> int:
        return self.config.steps

    @property
    def env_steps(self) -> int:
        """The environment steps that training has taken."""
        return 0

    @property
    def batches_done(self) -> int:
        """Training batches so far, those before a resume included."""
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.completed

    @property
    def learning_rates(self) -> tuple[float, ...]:
        """Each optimiser's rate at the start."""
        return (self.config.learning_rate,)

    @property
    def progress(self) -> float:
        """The share of training that is done, by whichever of the trainer's limits is nearest."""
        trainer = self.trainer
        by_batches = self.batches_done / (trainer.num_training_batches * (trainer.max_epochs or 1))
        return min(1.0, max(0.0, by_batches, trainer.global_step / trainer.max_steps))

    def scheduled(self, first: float, last: float) -> float:
        return first + (last - first) * self.progress

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.config.learning_rate, fused=True)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Set from the config at every step, so that a checkpoint's rate never overrides it.
        decay = self.scheduled(1, self.config.final_learning_rate_ratio)
        for optimiser, rate in zip(self.trainer.optimizers, self.learning_rates, strict=True):
            optimiser.param_groups[0]["lr"] = rate * decay

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_finite()

    def check_finite(self) -> None:
        if not all(weights.isfinite().all() for weights in self.parameters()):
            raise MirageError(
                f"the {self.stage}'s weights are no longer finite: lower {self.stage}.learning_rate"
            )

    def training_step(self, batch: TensorDict) -> Tensor | None:
        return self._logged_loss(batch, "train")

    def validation_step(self, batch: TensorDict) -> None:
        self._logged_loss(batch, "val")

    def test_step(self, batch: TensorDict) -> None:
        self._logged_loss(batch, "test")


class OnlineModule(StageModule):
    """Learns from rollouts of its own, one a batch. Its `steps` are the environment's."""

    log_every = 5
    validation_batches = 1

    def __init__(self, config: TrainingConfig, sizes: dict[str, int]) -> None:
        super().__init__(config, sizes)
        self.automatic_optimization = False

    @property
    @abstractmethod
    def steps_per_device(self) -> int:
        """In one rollout."""

    @property
    def rollout_size(self) -> int:
        return self.steps_per_device * self.trainer.world_size

    @property
    def training_batches(self) -> int:
        return math.ceil(self.config.steps / self.rollout_size)

    @property
    def env_steps(self) -> int:
        return self.batches_done * self.rollout_size
