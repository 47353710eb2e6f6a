"""A replay buffer of whole episodes, whose goals are relabelled as they are drawn."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, ReplayBuffer

from mirage_tl.data.trajectories import STATE, steps_done, steps_left


def mostly_moving(trajectories: TensorDict, distance: float, share: float) -> TensorDict:
    """The episodes that get this far from where they start, the first, and a share of the rest."""
    episode, position = trajectories["episode"], trajectories["achieved_goal"]
    start = position[torch.arange(len(episode), device=episode.device) - steps_done(episode)]
    kept = torch.rand(int(episode[-1]) + 1, device=episode.device) < share
    kept[0] = kept[episode[(position - start).norm(dim=-1) > distance]] = True
    return trajectories[kept[episode]]


class HindsightReplay(ReplayBuffer):
    """Holds trajectories that have a `desired_goal`, one row a state.

    The oldest rows are overwritten first, so a row's future outlives it. TorchRL's own
    `HERReplayBuffer` has no horizon, and looks for the episodes' ends at every draw.
    """

    def __init__(self, states: int, relabel: float, horizon: int, device: torch.device) -> None:
        super().__init__(storage=LazyTensorStorage(states, device=device))
        self._relabel, self._horizon, self._device = relabel, horizon, device

    def add_episodes(self, trajectories: TensorDict) -> None:
        left = steps_left(trajectories["episode"])
        self.extend(trajectories.exclude("episode").set("left", left))

    def _rows(self, count: int) -> Tensor:
        return torch.randint(len(self), (count,), device=self._device)

    def positions(self, count: int) -> Tensor:
        return self[:]["achieved_goal"][self._rows(count)]

    def steps(self, count: int) -> TensorDict:
        """Steps with their `next` states. An episode's last state stands for the step before it,
        unless that is overwritten: then it is dropped."""
        stored, rows = self[:], self._rows(count)
        rows = (rows - (stored["left"][rows] == 0).long()) % len(self)
        rows = rows[stored["left"][rows] > 0]
        steps = stored[rows]
        ahead = 1 + torch.randint_like(rows, 2**40) % steps.pop("left").clamp(max=self._horizon)
        later = stored["achieved_goal"][(rows + ahead) % len(self)]
        relabelled = torch.rand_like(later[:, :1]) < self._relabel
        steps["desired_goal"] = torch.where(relabelled, later, steps["desired_goal"])
        return steps.set("next", stored.select(*STATE)[(rows + 1) % len(self)])

    def contents(self) -> dict[str, Any]:
        """Plain tensors, oldest first, which `extend` takes back as a TensorDict."""
        stored = self[:].to_dict()
        return {key: rows.roll(-self.write_count % len(self), 0) for key, rows in stored.items()}
