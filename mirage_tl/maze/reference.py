"""Playing whole episodes in the benchmarks' own environments, through `Agent.act`."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from tqdm import tqdm

from mirage_tl.agent import Agent
from mirage_tl.envs.benchmark import BenchmarkTask, make_benchmark_env, play_protocol, with_goal
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.layouts import OGBENCH
from mirage_tl.maze.robots import ROBOTS
from mirage_tl.maze.task import MazeTask

_ENVS_AT_ONCE = 32
_OGBENCH_ENVS = {"ogbench-ant": "antmaze", "ogbench-point": "pointmaze"}


class _FarApart(gymnasium.Wrapper):
    """Starts each episode with one of these [n, 2, 2] pairs of cells. Its goal pays once."""

    def __init__(self, env: gymnasium.Env, pairs: np.ndarray) -> None:
        super().__init__(env)
        self._pairs = pairs

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        start, goal = np.random.default_rng(seed).choice(self._pairs)
        self._paid = False
        return self.env.reset(seed=seed, options={"reset_cell": start, "goal_cell": goal})

    def step(self, action: np.ndarray) -> Any:
        seen, reached, *rest = self.env.step(action)
        reward, self._paid = bool(reached) and not self._paid, bool(reached) or self._paid
        return seen, float(reward), *rest


def make_reference_env(task: MazeTask, apart: float | None = None) -> gymnasium.Env:
    """The reference environment under the paper's rules, or OGBench's under its own."""
    if (maze := task.layout) is None:
        raise InputError("env.maze is null, so there is no environment to play in")
    if maze.thickness != maze.cell:
        raise InputError("the reference environment has no thin walls: choose another backend")
    if _is_ogbench(task):
        return _make_ogbench_env(task)
    if (name := task.make_robot().reference_env) is None or maze.origin is not None:
        raise InputError(
            "no reference environment has this robot in this maze: choose another backend"
        )
    env: Any = gymnasium.make(
        f"gymnasium_robotics:{name}",
        maze_map=maze.walls.astype(int).tolist(),
        continuing_task=True,
        reset_target=apart is None,
        max_episode_steps=task.episode_steps,
    )
    Path(env.unwrapped.tmp_xml_file_path).unlink()  # it is loaded by now, and never cleaned up
    if apart is None:
        return env
    return _FarApart(env, np.argwhere(maze.floor)[maze.far_pairs(apart)])


def _is_ogbench(task: MazeTask) -> bool:
    return task.robot in _OGBENCH_ENVS and str(task.maze).startswith(OGBENCH)


def _make_ogbench_env(task: MazeTask) -> gymnasium.Env:
    if find_spec("ogbench") is None:
        raise InputError("this reference environment is OGBench's: pip install --no-deps ogbench")
    name = f"{_OGBENCH_ENVS[str(task.robot)]}-{str(task.maze).removeprefix(OGBENCH)}"
    return make_benchmark_env(f"{name}-v0", max_episode_steps=task.episode_steps)


def true_maze(task: Task) -> tuple[Maze | None, slice]:
    """For pictures alone: a task's maze, and the columns of a flat observation that lie in it."""
    name = task.id if isinstance(task, BenchmarkTask) else ""
    if found := re.fullmatch(r"(ogbench:)?[a-z]+maze-(medium|large|giant|teleport)-v0", name):
        return Maze.of(OGBENCH + found[2]), slice(2)
    if found := re.search(r"(Point|Ant)Maze_(UMaze|Medium|Large)", name):
        return Maze.of(found[2].lower(), ROBOTS[found[1].lower()]().cell_size), slice(-2, None)
    return getattr(task, "layout", None), slice(2)


def _play_ogbench(
    agent: Agent, task: MazeTask, episodes: int, seed: int, progress: bool
) -> TensorDict:
    """OGBench's protocol: its tasks in turn, and an episode ends at its one goal."""
    played = play_protocol(
        lambda: with_goal(make_reference_env(task)), agent, episodes, seed, progress
    )
    last = agent.robot.split_state(played.pop("observation"))["observation"]
    return played.exclude("ended_at_goal").set("fallen", agent.robot.has_fallen(last)[:, 0])


def play_reference(
    agent: Agent,
    task: MazeTask,
    episodes: int,
    seed: int,
    apart: float | None = None,
    progress: bool = False,
) -> TensorDict:
    """Returns `goals` and `fallen` as [episodes]. Episode i is seeded with `seed` + i."""
    if _is_ogbench(task):
        return _play_ogbench(agent, task, episodes, seed, progress)
    width = min(episodes, _ENVS_AT_ONCE)
    envs = gymnasium.vector.SyncVectorEnv([lambda: make_reference_env(task, apart)] * width)
    starts = range(0, episodes, width)
    results = []
    with tqdm(
        desc="evaluation", total=len(starts) * task.episode_steps, disable=not progress
    ) as bar:
        for first in starts:
            observation: Any = envs.reset(seed=seed + first)[0]
            agent.reset()
            goals = np.zeros(width)
            for _ in range(task.episode_steps):
                observation, reward, *_ = envs.step(agent.act(observation))
                goals += reward
                bar.update()
            fallen = agent.robot.has_fallen(torch.from_numpy(observation["observation"]))
            batch = {"goals": torch.from_numpy(goals).long(), "fallen": fallen[:, 0]}
            if apart is not None:
                gap = torch.from_numpy(observation["achieved_goal"] - observation["desired_goal"])
                batch["ended_at_goal"] = gap.norm(dim=-1) <= agent.robot.goal_radius
            results.append(TensorDict(batch, [width]))
    envs.close()
    return torch.cat(results)[:episodes]
