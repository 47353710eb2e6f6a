"""The damage benchmark: taking transitions out of the data, before anything learns from it.

Like scoring, this reads the maze's layout: to lay a band across a corridor, and to tell one way
along it from the other. What is left holds no trace of the layout but its gaps.
"""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.data.trajectories import STRETCH, keep_steps, steps_done, steps_left
from mirage_tl.errors import InputError
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.maze.grid import Maze
from mirage_tl.parts.base import Part
from mirage_tl.parts.values import Count, Fraction, Positive, seed_for


class Damage(Part):
    """What is taken out of a run's data."""

    kind: Literal["none", "bands", "one_way", "random"] = "none"
    """Nothing, bands across corridors, motion in one direction, or random stretches."""
    bands: Count = 3
    """How many corridors are cut. The seed chooses them."""
    width: Annotated[Positive, Field(ge=0.5)] = 2.0
    """Of each band, in metres: too wide for one step to jump. A wall is 4 m thick."""
    share: Annotated[Fraction, Field(lt=1)] = 0.9
    """Of the data that random damage removes."""

    def check(self, task_layout: Maze | None) -> None:
        if self.kind in ("bands", "one_way") and task_layout is None:
            raise InputError(f"damage.kind={self.kind} needs a maze")
        corridors = len(task_layout.corridors()[0]) if task_layout else 0
        if self.kind == "bands" and self.bands > corridors:
            raise InputError(
                f"damage.bands is {self.bands}, but this maze has {corridors} cells of straight "
                "corridor to cut"
            )

    def __call__(self, trajectories: TensorDict, maze: Maze | None, seed: int) -> TensorDict:
        """The trajectories that are left. Each unbroken piece of an episode is an episode."""
        episode, random = trajectories["episode"], np.random.default_rng(seed_for(seed, "damage"))
        if self.kind == "random":
            draws = random.random(len(episode) // STRETCH + 1)
            kept = torch.from_numpy(draws >= self.share).to(episode.device)
            return keep_steps(trajectories, kept.repeat_interleave(STRETCH)[: len(episode)])
        if self.kind == "none" or maze is None:
            return trajectories
        position = trajectories["achieved_goal"]
        if self.kind == "one_way":
            return keep_steps(trajectories, _heads_onward(position, episode, maze))
        centres, halves = (position.new_tensor(part) for part in self.boxes(maze, random))
        outside = ((position[:, None] - centres).abs() > halves).any(-1).all(-1)
        return keep_steps(trajectories, outside & outside.roll(-1))

    def boxes(self, maze: Maze, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The bands' xy centres and half sizes, [bands, 2] each. Each reaches from wall to wall."""
        centres, axes = maze.corridors()
        chosen = random.permutation(len(centres))[: self.bands]
        across = maze.cell - maze.thickness / 2
        return centres[chosen], np.where(axes[chosen], self.width / 2, across)


def _heads_onward(position: Tensor, episode: Tensor, maze: Maze) -> Tensor:
    """[rows]: whether the motion around a row leads away from the maze's first cell."""
    cells, passages = (torch.from_numpy(part).to(position.device) for part in maze.passages())
    cells, first = cells.float(), passages.new_zeros(1)
    _, (homewards,) = shortest_paths(passages, cells.new_ones(passages.shape[1]), len(cells), first)
    onward = cells - cells[homewards]
    onward[0] = cells[passages[1, 0]] - cells[0]  # it has no cell before it
    row, half = torch.arange(len(episode), device=episode.device), STRETCH // 2
    later, earlier = (
        row + steps_left(episode).clamp(max=half),
        row - steps_done(episode).clamp(max=half),
    )
    return ((position[later] - position[earlier]) * onward[nearest(position, cells)]).sum(-1) > 0
