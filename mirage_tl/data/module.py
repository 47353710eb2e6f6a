"""The data module of every stage."""

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from lightning import LightningDataModule
from tensordict import TensorDict

from mirage_tl.models.base import StageModule
from mirage_tl.runs import Run


class Batches:
    """A known number of freshly drawn batches."""

    def __init__(self, draw: Callable[[], TensorDict], count: int) -> None:
        self._draw, self._count = draw, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[TensorDict]:
        return (self._draw() for _ in range(self._count))

    # Batches are independent draws, so a resumed epoch has no position to restore. Having these
    # two methods tells Lightning so.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class RunData(LightningDataModule):
    """Feeds a stage's module the batches that it asks for, from a run's earlier artifacts.

    Args:
        path: A run folder. For the encoder, `fit` also takes any dataset.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        self.run = Run.open_data(path)
        self.sizes = self.run.sizes

    @property
    def _module(self) -> StageModule:
        assert self.trainer is not None
        return cast(StageModule, self.trainer.lightning_module)

    def setup(self, stage: str) -> None:
        self._module.attach(self.run)
        if stage == "fit":
            self._module.prepare(self.run)

    def train_dataloader(self) -> Batches:
        # Lightning gives all ranks one seed.
        module = self._module
        torch.manual_seed((torch.initial_seed() + 1 + module.global_rank) % 2**63)
        return Batches(module.sampler(self.run, validation=False), module.training_batches)

    def val_dataloader(self) -> Batches:
        module = self._module
        return Batches(module.sampler(self.run, validation=True), module.validation_batches)

    def test_dataloader(self) -> Batches:
        return self.val_dataloader()
