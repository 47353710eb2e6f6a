"""Success, the time limit and the range of actions are the environment's own."""

import pickle
from copy import deepcopy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from tensordict import TensorDict
from torchrl.data import Bounded
from torchrl.envs import check_env_specs

from mirage_tl import make_env
from mirage_tl.envs.gymnasium_env import GymnasiumRobot, GymnasiumTask
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError
from mirage_tl.maze.task import MazeTask

POINT_MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"


class Conveyor(gymnasium.Env):
    """It succeeds at steps 3 and 4, far from its goal. At first it lies on its goal, and fails."""

    observation_space = Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Box(-99, 99, (2,)))
    )

    def __init__(self, says="is_success", failure=0.0, low=0.0):
        self.says, self.failure = says, failure
        self.action_space = Box(np.float32([low, 10]), np.float32([1, 20]))

    def _seen(self, action):
        position = np.float32([5 * max(0, self.time - 1), 0])
        return {"observation": action, "achieved_goal": position, "desired_goal": 0 * position}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._seen(np.zeros(2, np.float32)), {}

    def step(self, action):
        self.time += 1
        success = self.time in (3, 4)
        reward = -float(self.time) if self.failure is None else self.failure + success
        return self._seen(action), reward, False, False, {self.says: np.float32(success)}


gymnasium.register("Conveyor-v0", Conveyor, max_episode_steps=7)


def conveyor(episode_steps="auto", **kwargs):
    robot = GymnasiumRobot(gymnasium="Conveyor-v0", kwargs=kwargs)
    return GymnasiumTask(robot=robot, episode_steps=episode_steps)


@pytest.mark.parametrize(
    ("says", "failure"), [("is_success", None), ("success", None), ("other", 0), ("other", -1)]
)
def test_a_goal_pays_once_when_the_environment_says_so(says, failure):
    env = conveyor(says=says, failure=failure).env(2, "cpu")
    check_env_specs(env)
    after = env.rollout(100)["next"][0]
    assert after["reward"][:, 0].tolist() == [0, 0, 1, 0, 0, 0, 0]
    assert after["at_goal"][:, 0].tolist() == [0, 0, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"says": "other", "failure": None}, "Conveyor-v0 does not say when it succeeds"),
        ({"low": -np.inf}, "finite bounds"),
        ({"speed": 1}, "unexpected keyword argument 'speed'"),
    ],
)
def test_an_environment_that_cannot_be_used_is_named(kwargs, message):
    with pytest.raises(InputError, match=message):
        conveyor(**kwargs).env(1, "cpu")


@pytest.mark.parametrize(("setting", "steps"), [("auto", 7), (3, 3), (12, 12)])
def test_the_time_limit_is_its_own_unless_one_is_set(setting, steps):
    task, stored = conveyor(setting), GymnasiumTask(episode_steps=setting)
    assert task.env(1, "cpu").rollout(100).shape == (1, steps)
    stored.specs = task.specs
    assert task.episode_steps == stored.episode_steps == steps


def test_an_idle_arm_seldom_succeeds_in_fetchs_fifty_steps():
    robot = {"gymnasium": "gymnasium_robotics:FetchPush-v4", "cell_size": 0.2}
    env = make_env(robot=robot, device="cpu", seed=0)
    assert env.rollout(100).shape == (1, 50)
    idle = torch.zeros(1, 4)
    firsts = torch.cat([env.step(env.reset().set("action", idle))["next"] for _ in range(100)])
    near = (firsts["achieved_goal"] - firsts["desired_goal"]).norm(dim=-1) < 0.05
    assert torch.equal(firsts["reward"][:, 0] == 1, near)
    assert 0 < near.sum() < 20


def test_keyword_arguments_reach_the_environment_and_a_maze_of_ours_is_refused():
    corridor = [[1] * 12, [1, "r", *[0] * 8, "g", 1], [1] * 12]
    env = make_env(robot={"gymnasium": POINT_MAZE, "kwargs": {"maze_map": corridor}})
    assert env.reset()["desired_goal"][0, 0] > 4
    with pytest.raises(InputError, match=r"env\.maze"):
        make_env("large", robot={"gymnasium": POINT_MAZE})


def test_a_keyword_argument_that_names_a_file_needs_trust():
    assert conveyor(failure=0.5, says="success").imports() == []
    assert conveyor(xml_file="~/ant.xml").imports() == ["~/ant.xml"]


@pytest.mark.parametrize("duplicate", [deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_keeps_its_state_or_else_asks_for_a_reset(duplicate):
    env = conveyor().env(1, "cpu")
    state = env.rollout(2)[:, -1]["next"]
    for each in (duplicate(env), env):
        assert each.rand_step(state.clone())["next", "reward"] == 1
    env = make_env(robot={"gymnasium": POINT_MAZE})
    state, twin = env.reset(), duplicate(env)
    with pytest.raises(gymnasium.error.ResetNeeded):
        twin.rand_step(state)
    assert twin.rollout(3).shape == (1, 3)


def test_an_action_spans_the_environments_range():
    env = conveyor().env(1, "cpu")
    after = env.step(env.reset().set("action", torch.tensor([[-1, 0.5]])))["next"]
    assert after["observation"].tolist() == [[0, 17.5]]


def test_so_it_does_in_a_torchrl_environment_of_a_users_own():
    class Wide(Task):
        def make_env(self, num_envs):
            env = make_env(num_envs=num_envs, robot="ogbench-point", device="cpu")
            env.action_spec = Bounded(0.0, 1.0, (num_envs, 2))
            return env

    env = Wide().env(1, "cpu")
    step = env.step(env.reset().set("action", torch.tensor([[-1.0, 0]])))
    moved = step["next", "achieved_goal"] - step["achieved_goal"]
    torch.testing.assert_close(moved, torch.tensor([[0, 0.1]]))
    assert Wide().specs.action_range == ((0, 0), (1, 1))


ROOM = ("#####", "#...#", "#...#", "#...#", "#####")
UNIT = torch.tensor([[-1, -1], [1, 1], [0.5, -0.2], [0, 0]])  # the last row has no action


def adopted(task, low, high):
    low, high = torch.tensor(low), torch.tensor(high)
    actions = (low + (UNIT + 1) / 2 * (high - low)) * torch.tensor([[1], [1], [1], [0]])
    rows = {key: torch.randn(4, 2) for key in ("observation", "achieved_goal")}
    data = TensorDict(rows | {"action": actions, "episode": torch.zeros(4).long()}, [4])
    return task.adopt(data, "my data")


@pytest.mark.parametrize(
    ("task", "low", "high", "action_range"),
    [
        (conveyor, [0, 10], [1, 20], ((0, 10), (1, 20))),
        (lambda: MazeTask(maze=ROOM, robot="ogbench-point"), -1, 1, None),
        (lambda: MazeTask(maze=ROOM, robot="ogbench-point"), 0, 1, None),
        (lambda: MazeTask(maze=None), -5, 3, ((-5, -5), (3, 3))),
        (lambda: MazeTask(maze=None), 0, 1, ((0, 0), (1, 1))),
    ],
)
def test_given_actions_are_brought_to_the_learners_range(task, low, high, action_range):
    data, specs = adopted(task(), low, high)
    torch.testing.assert_close(data["action"], UNIT)
    assert specs.action_range == action_range


def test_given_actions_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match="my data has actions from -3 to 3"):
        adopted(MazeTask(maze=ROOM, robot="ogbench-point"), -3, 3)
