"""The damage benchmark: taking transitions out of the data, before anything learns from it.

Like scoring, this reads the maze's layout: to lay a band across a corridor, and to tell one way
along it from the other. What is left holds no trace of the layout but its gaps.
"""

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.config import DamageConfig, EnvConfig
from mirage_tl.data.trajectories import STRETCH, keep_steps, steps_done, steps_left
from mirage_tl.envs.maze import Maze
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.paths import shortest_paths


def damaged(
    trajectories: TensorDict, config: DamageConfig, env: EnvConfig, seed: int
) -> TensorDict:
    """The trajectories that are left. Each unbroken piece of an episode is an episode."""
    position, episode = trajectories["achieved_goal"], trajectories["episode"]
    if config.kind == "bands":
        centres, halves = (position.new_tensor(part) for part in bands(config, env, seed))
        outside = ((position[:, None] - centres).abs() > halves).any(-1).all(-1)
        return keep_steps(trajectories, outside & outside.roll(-1))
    if config.kind == "one_way":
        return keep_steps(trajectories, _heads_onward(position, episode, env.layout))
    if config.kind == "random":
        draws = np.random.default_rng(seed).random(len(episode) // STRETCH + 1)
        kept = torch.from_numpy(draws >= config.share).to(episode.device)
        return keep_steps(trajectories, kept.repeat_interleave(STRETCH)[: len(episode)])
    return trajectories


def bands(config: DamageConfig, env: EnvConfig, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The bands' xy centres and half sizes, [bands, 2] each. Each reaches from wall to wall."""
    centres, axes = env.layout.corridors()
    chosen = np.random.default_rng(seed).permutation(len(centres))[: config.bands]
    across = env.cell_size - env.wall_thickness / 2
    return centres[chosen], np.where(axes[chosen], config.width / 2, across)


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
