"""A task that is scored by OGBench's protocol, in its own environment and on all cores."""

import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tqdm import tqdm

from mirage_tl.envs.gymnasium_env import GymnasiumRobot, GymnasiumTask
from mirage_tl.envs.joints import mend_joint_access
from mirage_tl.envs.processes import in_processes
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.parts.values import AUTO

_OGBENCH = "ogbench dm_control dm_env lxml"  # what its environments import
_ENVS_AT_ONCE = 25  # a batch of episodes, which one process plays
_MODEL_BYTES = 2**28  # of a batch's compiled models. Its environments take about three times that.

# OGBench's arm makes its action space anew at each use, from double-precision bounds.
warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered by casting to float32")


def make_benchmark_env(name: str, **options: Any) -> gymnasium.Env:
    """The environment of any Gymnasium id. OGBench's need no module before them."""
    if ":" not in name and name not in gymnasium.registry and find_spec("ogbench"):
        import_module("ogbench")
    try:
        if "gymnasium_robotics" in name:
            mend_joint_access()
        with warnings.catch_warnings():  # that there is no display, which scoring does not need
            warnings.filterwarnings("ignore", module="glfw")
            env = gymnasium.make(name, **options)
    except (gymnasium.error.Error, ImportError) as error:
        is_installed = all(map(find_spec, _OGBENCH.split()))
        hint = "" if is_installed else f". For OGBench's, pip install --no-deps {_OGBENCH}"
        raise InputError(f"{name}: {error}{hint}") from None
    if type(env.unwrapped).__module__.startswith("ogbench.locomaze"):
        Path(env.unwrapped.fullpath).unlink()  # type: ignore[attr-defined]  # it leaves this behind
    return env


class _GoalFromInfo(gymnasium.ObservationWrapper):
    """Makes a goal dictionary of a flat observation and the `goal` that a reset's `info` holds."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        keys = ("observation", "desired_goal")
        self.observation_space = spaces.Dict(dict.fromkeys(keys, env.observation_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        if np.shape(info.get("goal", ())) != np.shape(observation):
            raise InputError(f'{self.env.unwrapped} gives no whole observation as info["goal"]')
        self._goal = info["goal"]
        return self.observation(observation), info

    def observation(self, observation: Any) -> Any:
        return {"observation": observation, "desired_goal": self._goal}


def with_goal(env: gymnasium.Env) -> gymnasium.Env:
    """An environment that gives goal dictionaries, whether or not it did."""
    return env if isinstance(env.observation_space, spaces.Dict) else _GoalFromInfo(env)


class BenchmarkTask(GymnasiumTask):
    """An environment with goal dictionaries, or with a whole observation as `info["goal"]`."""

    id: str = ""
    """A Gymnasium id, such as `antmaze-giant-v0`."""

    robot: None = None

    @property
    def _robot(self) -> GymnasiumRobot:
        return GymnasiumRobot(gymnasium=self.id)

    def make_gymnasium(self, **options: Any) -> gymnasium.Env:
        limit = None if self.episode_steps == AUTO else self.episode_steps
        return with_goal(make_benchmark_env(self.id, max_episode_steps=limit, **options))

    def adopt(self, data: TensorDict, source: str) -> tuple[TensorDict, Specs]:
        """Flat data may hold a goal dictionary's `achieved_goal` as its last columns."""
        specs = self.specs
        if specs.has_position and "achieved_goal" not in data:
            self.specs = specs.changed(
                observation=specs.state, goal=specs.state, has_position=False
            )
        return super().adopt(data, source)

    def play(self, agent: Any, episodes: int, seed: int, progress: bool = False) -> TensorDict:
        return play_protocol(self.make_gymnasium, agent, episodes, seed, progress)


def play_protocol(
    make_env: Callable[[], gymnasium.Env],
    agent: Any,
    episodes: int,
    seed: int,
    progress: bool = False,
) -> TensorDict:
    """Plays an environment's tasks in turn, if it has several. Success is `info`'s at the end.

    An agent on the CPU shares the episodes among forked processes, which changes no result.

    Returns:
        For each episode: `goals` (1 for success), `ended_at_goal`, its `task`, its `steps` and its
        last `observation`.
    """
    envs: list[Any] = [make_env()]
    model_bytes = getattr(getattr(envs[0].unwrapped, "model", None), "nbuffer", 1)

    def play(numbers: range) -> dict[str, Any]:
        envs.extend(make_env() for _ in range(len(numbers) - len(envs)))
        agent.reset()
        return _play_batch(envs[: len(numbers)], agent, numbers, seed)

    size = min(_ENVS_AT_ONCE, 1 + _MODEL_BYTES // model_bytes)
    batches = [range(episodes)[n : n + size] for n in range(0, episodes, size)]
    share: Any = in_processes if agent.device.type == "cpu" else map
    state = np.random.get_state()
    try:
        played = list(tqdm(share(play, batches), "evaluation", len(batches), disable=not progress))
    finally:
        np.random.set_state(state)
    return torch.cat([TensorDict(each).auto_batch_size_(1) for each in played])


def _play_batch(envs: list[Any], agent: Any, numbers: range, seed: int) -> dict[str, Any]:
    count = getattr(envs[0].unwrapped, "num_tasks", None)
    tasks, seen = np.array(numbers) % (count or 1) + 1, []
    for env, number, task in zip(envs, numbers, tasks.tolist(), strict=True):
        # OGBench draws its jitter from the global generator, and its goal's pose by random actions.
        np.random.seed((seed + number) % 2**32)
        env.action_space.seed(seed + number)
        seen.append(env.reset(seed=seed + number, options={"task_id": task} if count else None)[0])
    playing, steps = np.ones(len(envs), bool), np.zeros(len(envs), int)
    success = np.zeros_like(playing)
    while playing.any():
        batch = {key: np.array([each[key] for each in seen]) for key in seen[0]}
        state = batch if "achieved_goal" in batch else batch["observation"]
        actions = agent.act(state, batch["desired_goal"])
        steps += playing
        for row in np.flatnonzero(playing):
            seen[row], _, terminated, truncated, info = envs[row].step(actions[row])
            playing[row] = not (terminated or truncated)
            if not playing[row] and not {"success", "is_success"} & info.keys():
                raise InputError(f'{envs[row].unwrapped} ends with no "success" in its info')
            success[row] = info.get("success", info.get("is_success", False))
    last = np.array([each["observation"] for each in seen])
    outcome = {"goals": success.astype(int), "ended_at_goal": success}
    return outcome | {"task": tasks, "steps": steps, "observation": last}
