"""Lightning data modules: batches that are drawn from trajectories, or collected by acting."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning import LightningDataModule
from tensordict import NestedKey, TensorDict
from torchrl.envs import TransformedEnv

from mirage_tl.data.rollouts import take, transitions
from mirage_tl.data.trajectories import WindowSampler, split, states_of

Sampler = Callable[[], TensorDict]


def batches_done(trainer: Any) -> int:
    """Training batches so far, those before a resume included."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed


class Batches:
    """A known number of freshly drawn batches."""

    def __init__(self, draw: Sampler, count: int) -> None:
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


@dataclass(eq=False, kw_only=True)
class Sampled(LightningDataModule):
    """An epoch is `batches` independent draws. A subclass says how to draw one."""

    batches: int = 1000
    validation_batches: int = 8

    def __post_init__(self) -> None:
        super().__init__()

    def sampler(self, validation: bool, device: torch.device) -> Sampler:
        """A function that draws a batch on the device, for training or for validation."""
        raise NotImplementedError

    def _loader(self, validation: bool, count: int) -> Batches:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        return Batches(self.sampler(validation, device), count)

    def train_dataloader(self) -> Batches:
        if trainer := self.trainer:
            # Lightning gives all ranks one seed, and a resumed run the seed that it began with.
            offset = 1 + trainer.global_rank + trainer.world_size * batches_done(trainer)
            torch.manual_seed((torch.initial_seed() + offset) % 2**63)
        return self._loader(False, self.batches)

    def val_dataloader(self) -> Batches:
        return self._loader(True, self.validation_batches)

    def test_dataloader(self) -> Batches:
        return self.val_dataloader()


@dataclass(eq=False)
class PairData(Sampled):
    """Batches of a `state`, its `action` and `next_state`, and a `later_state` of its episode.

    The later state is `offset` steps on, which is uniform from 1 to `window`. One episode in twenty
    is held out for validation. Data with no actions gives zeros.
    """

    trajectories: TensorDict
    batch_size: int = 256
    window: int = 32

    def sampler(self, validation: bool, device: torch.device) -> Sampler:
        data = split(self.trajectories, validation).to(device)
        states, windows = states_of(data), WindowSampler(data["episode"], length=1)
        actions = data.get("action", states.new_zeros((), dtype=torch.float).expand(len(data), 1))

        def draw() -> TensorDict:
            rows = windows.starts(self.batch_size)
            offset = windows.offsets(rows, self.window)
            batch = {"state": states[rows], "next_state": states[rows + 1], "offset": offset}
            batch |= {"action": actions[rows], "later_state": states[rows + offset]}
            return TensorDict(batch, [len(rows)])

        return draw


@dataclass(eq=False)
class Rollouts(Sampled):
    """A batch is a [num_envs, steps] rollout, and one for validation is whole episodes.

    Args:
        make_env: Gives the training environments, on the device that training uses.
        actor: Adds an `action` to a state.
        evaluate: Plays the episodes for validation.
        keys: What is kept of each transition.
        num_envs: Those that `make_env` gives.
        steps: Of each environment in a rollout.
        total_steps: Of all environments on all devices, in an epoch.
        restart: Whether each rollout starts new episodes.
    """

    make_env: Callable[[], TransformedEnv]
    actor: Callable[[TensorDict], TensorDict]
    evaluate: Sampler
    keys: Sequence[NestedKey]
    num_envs: int
    steps: int
    total_steps: int
    restart: bool = False

    @cached_property
    def env(self) -> TransformedEnv:
        return self.make_env()

    def setup(self, stage: str) -> None:
        size = self.num_envs * self.steps * (self.trainer.world_size if self.trainer else 1)
        self.batches, self.validation_batches = math.ceil(self.total_steps / size), 1

    def sampler(self, validation: bool, device: torch.device) -> Sampler:
        return self.evaluate if validation else self._rollouts().__next__

    def _rollouts(self) -> Iterator[TensorDict]:
        stream = transitions(self.env, self.actor)
        while True:
            yield take(stream, self.steps, self.keys)
            stream = transitions(self.env, self.actor) if self.restart else stream
