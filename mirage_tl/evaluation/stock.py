"""Playing whole episodes in Gymnasium-Robotics' own environment, through `Agent.act`."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from tqdm import tqdm

from mirage_tl.agent import Agent
from mirage_tl.config import EnvConfig
from mirage_tl.envs.maze import CELL_SIZE, Maze
from mirage_tl.envs.robots import ROBOTS
from mirage_tl.errors import InputError

_ENVS_AT_ONCE = 32


def make_stock_env(config: EnvConfig) -> gymnasium.Env:
    """The stock environment under the paper's rules."""
    if config.wall_thickness != CELL_SIZE:
        raise InputError("the stock environment has no thin walls: choose another backend")
    env: Any = gymnasium.make(
        f"gymnasium_robotics:{ROBOTS[config.robot].stock_env}",
        maze_map=Maze.of(config.maze).walls.astype(int).tolist(),
        continuing_task=True,
        reset_target=True,
        max_episode_steps=config.episode_steps,
    )
    Path(env.unwrapped.tmp_xml_file_path).unlink()  # it is loaded by now, and never cleaned up
    return env


def play_stock(agent: Agent, episodes: int, seed: int, progress: bool = False) -> TensorDict:
    """Returns `goals` and `fallen` as [episodes]. Episode i is seeded with `seed` + i."""
    config = agent.run.config.env
    width = min(episodes, _ENVS_AT_ONCE)
    envs = gymnasium.vector.SyncVectorEnv([lambda: make_stock_env(config)] * width)
    starts = range(0, episodes, width)
    results = []
    with tqdm(
        desc="evaluation", total=len(starts) * config.episode_steps, disable=not progress
    ) as bar:
        for first in starts:
            observation: Any = envs.reset(seed=seed + first)[0]
            agent.reset()
            goals = np.zeros(width)
            for _ in range(config.episode_steps):
                observation, reward, *_ = envs.step(agent.act(observation))
                goals += reward
                bar.update()
            fallen = agent.run.robot.has_fallen(torch.from_numpy(observation["observation"]))
            batch = {"goals": torch.from_numpy(goals).long(), "fallen": fallen[:, 0]}
            results.append(TensorDict(batch, [width]))
    envs.close()
    return torch.cat(results)[:episodes]
