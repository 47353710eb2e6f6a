"""The trajectory TensorDict, and sampling from it within episodes.

It has one row a state, in time order, under the keys `observation`, `action`, `episode` and, if
the data says which values are a position, `achieved_goal`. A row's action leads to the next row.
An episode's last row has an action of zeros. If the encoder sees positions only through a view,
each row also has its `view`.
"""

from collections.abc import Mapping
from typing import Protocol

import torch
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.errors import InputError

STATE = ("observation", "achieved_goal")
HELD_OUT_EVERY = 20  # episodes
STRETCH = 20  # steps that are kept, removed or judged together


class Encodes(Protocol):
    """What graphs and transforms need of `mirage_tl.models.encoder.BaseEncoder`."""

    latent_size: int
    in_keys: list[str]

    def encode_goal(self, goal: Tensor) -> Tensor: ...
    def encode_task(self, inputs: Mapping[str, Tensor]) -> Tensor: ...
    def encode_rows(self, trajectories: TensorDict, as_goals: bool = False) -> Tensor: ...


def goals_of(rows: Mapping[str, Tensor]) -> Tensor:
    """The goal that each state achieves: its position, or else the whole observation."""
    return rows["achieved_goal" if "achieved_goal" in rows else "observation"]


def goals_as_seen(rows: Mapping[str, Tensor]) -> Tensor:
    """As `goals_of`, through any view."""
    return rows["view"] if "view" in rows else goals_of(rows)


def states_of(rows: Mapping[str, Tensor]) -> Tensor:
    """What an encoder takes: each observation, followed by its position if it has one."""
    if "achieved_goal" not in rows:
        return rows["observation"]
    position = goals_as_seen(rows)
    return torch.cat([rows["observation"].flatten(position.ndim - 1), position], dim=-1)


def diverged(outcome: TensorDict) -> Tensor:
    """[..., 1] flags of the steps whose physics failed, for an environment that may give none."""
    return outcome.get("diverged", torch.zeros_like(outcome["done"]))


def from_rollout(rollout: TensorDict) -> TensorDict:
    """The trajectories in a [envs, steps] rollout. A step that diverged is left out."""
    after = rollout["next"]
    kept = ~diverged(after)[..., 0]
    last = after["done"][..., 0].clone()
    last[:, -1] = True
    last[:, :-1] |= ~kept[:, 1:]
    last &= kept

    # Each step gives its state, and an episode's last step also gives the state that it led to.
    final = after.select(*STATE, "desired_goal", strict=False)
    final["action"] = torch.zeros_like(rollout["action"])
    rows: TensorDict = torch.stack([rollout.select(*final.keys()), final], dim=2)
    present = torch.stack([kept, last], dim=2)
    ends = torch.stack([torch.zeros_like(last), last], dim=2)[present].long()
    return rows[present].set("episode", ends.cumsum(0) - ends)


def steps_left(episode: Tensor) -> Tensor:
    """[rows]: how many more rows each row's episode has."""
    lengths = episode.unique_consecutive(return_counts=True)[1]
    last_row = (lengths.cumsum(0) - 1).repeat_interleave(lengths)
    return last_row - torch.arange(len(episode), device=episode.device)


def steps_done(episode: Tensor) -> Tensor:
    """[rows]: how many rows of its episode come before each row."""
    return steps_left(episode.flip(0)).flip(0)


def keep_steps(trajectories: TensorDict, kept: Tensor) -> TensorDict:
    """Only the steps that lead on from the [rows] `kept`. Where one is missing, an episode ends."""
    kept = kept & (steps_left(trajectories["episode"]) > 0)
    present = kept | kept.roll(1)  # the last row is never kept, so nothing wraps round
    rows, ends = trajectories[present], ~kept[present]
    rows["action"] = rows["action"].masked_fill(ends[:, None], 0)
    return rows.set("episode", ends.cumsum(0) - ends.long())


def split(trajectories: TensorDict, validation: bool) -> TensorDict:
    """The episodes for validation, which are one in twenty, or else the others.

    Where there are fewer than twenty, their pieces stand for episodes.
    """
    episodes, number = trajectories["episode"].unique_consecutive(return_inverse=True)
    if len(episodes) < HELD_OUT_EVERY:
        if len(number) < 2 * STRETCH:
            raise InputError(f"the data has only {len(number)} states: too few to hold some out")
        length = max(STRETCH, len(number) // (5 * HELD_OUT_EVERY))
        number = (steps_done(trajectories["episode"]) % length == 0).cumsum(0) - 1
        trajectories = trajectories.copy().set("episode", number)
    return trajectories[(number % HELD_OUT_EVERY == 0) == validation]


class WindowSampler:
    """Draws rows that have at least `length` more steps in their episode, from `among` them."""

    def __init__(self, episode: Tensor, length: int, among: Tensor | bool = True) -> None:
        self._steps_left = steps_left(episode)
        self._starts = ((self._steps_left >= length) & among).nonzero()[:, 0]
        if not len(self._starts):
            raise InputError(f"no episode of the data is {length} steps long")

    def starts(self, count: int) -> Tensor:
        return self._starts[torch.randint(len(self._starts), (count,), device=self._starts.device)]

    def offsets(self, starts: Tensor, most: int) -> Tensor:
        """For each row, a number of steps that is uniform from 1 to `most` or the episode's end."""
        limit = self._steps_left[starts].clamp(max=most)
        return 1 + torch.randint_like(limit, 2**40) % limit

    def pairs(self, count: int, most: int) -> tuple[Tensor, Tensor]:
        """Random rows, and for each a row of its episode that is 1 to `most` steps later."""
        starts = self.starts(count)
        return starts, starts + self.offsets(starts, most)
