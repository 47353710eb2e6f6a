import math

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import check_env_specs

from mirage_tl.envs.maze import Maze
from mirage_tl.envs.robots import Ant
from mirage_tl.models.ppo import PPO
from mirage_tl.runs import Run
from mirage_tl.transforms import BodyFrame, Planner, ProgressReward, RandomHeading


def outcome(positions, quaternions, rewards):
    observation = torch.zeros(len(rewards), 27)
    observation[:, 1:5] = torch.tensor(quaternions)
    never = torch.zeros(len(rewards), 1, dtype=torch.bool)
    return TensorDict(
        observation=observation,
        achieved_goal=torch.tensor(positions),
        reward=torch.tensor(rewards)[:, None],
        done=never,
        terminated=never,
        batch_size=[len(rewards)],
    )


def test_progress_reward_by_hand():
    upright, tilted, flipped = [1.0, 0, 0, 0], [0.75**0.5, 0.5, 0, 0], [0.0, 1, 0, 0]
    before = TensorDict(achieved_goal=torch.zeros(3, 2), subgoal=torch.tensor([[3.0, 4]] * 3))
    before["action"] = torch.tensor([[0.0, 0], [0.5, -0.5], [1, 1]])
    after = outcome([[3.0, 0], [0, -0.0], [3, 10]], [upright, tilted, flipped], [0.0, 1, 0])
    after["subgoal"] = torch.full((3, 2), 100.0)  # the planner has moved on, which must not count
    reward = ProgressReward(Ant(), goal_bonus=2, fall_penalty=10, effort_penalty=0.2)
    after = reward._step(before, after)
    assert after["reward"][:, 0].tolist() == pytest.approx([1, 2 - 0.1, -1 - 10 - 0.4])
    assert after["task_reward"][:, 0].tolist() == [0, 1, 0]
    assert after["terminated"][:, 0].tolist() == after["done"][:, 0].tolist() == [0, 0, 1]


def test_headings_change_at_the_stated_rate_and_on_reset():
    heading = RandomHeading(2, mean_steps=10)
    state = TensorDict(achieved_goal=torch.zeros(5000, 2), batch_size=[5000])
    first = heading._reset(state.empty(), state.copy())["subgoal"]
    mask = torch.arange(5000) < 1000
    heading._reset(state.empty().set("_reset", mask[:, None]), state.copy())
    changed = (heading._step(state, state.copy())["subgoal"] != first).any(-1)
    assert changed[mask].all()
    assert changed[~mask].float().mean().item() == pytest.approx(0.1, abs=0.02)
    assert first.mean(0).abs().max() < 0.1


def test_the_training_environment_matches_its_specs(tiny_run):
    run = Run.open(tiny_run)
    check_env_specs(PPO.from_run(run).make_env(run, 3))


def test_planning_and_the_training_reward_never_see_the_walls(monkeypatch):
    """With every view of the layout broken, a point that follows subgoals still rounds the U."""
    run = Run.open("umaze")
    run.config.env.maze = None

    def forbidden(*arguments):
        raise AssertionError("the learner read the maze's layout")

    monkeypatch.setattr(Maze, "__getattribute__", forbidden)
    monkeypatch.setattr("mirage_tl.envs.maze.LAYOUTS", None)
    transforms = Planner.from_run(run), BodyFrame(run.robot), ProgressReward(run.robot)

    def arrive(position):
        state = outcome([position], [[1.0, 0, 0, 0]], [0.0])
        return state.set("desired_goal", torch.tensor([[-4.0, -4]]))

    state, path, earned = transforms[0](arrive([-4.0, 4])), [], 0
    for _ in range(150):
        move = (state["subgoal"] - state["achieved_goal"]).renorm(2, 0, 0.2)
        path.append((state["achieved_goal"] + move)[0].tolist())
        state["action"], after = torch.zeros(1, 8), arrive(path[-1])
        for transform in transforms:
            after = transform._step(state, after)
        state, earned = after, earned + after["reward"].item()

    assert path[-1] == pytest.approx([-4, -4])
    to_wall = [math.hypot(max(x - 2, 0), max(abs(y) - 2, 0)) for x, y in path]
    assert min(to_wall) > 0.25  # the torso's radius
    assert 16.6 < earned < 24  # between the taut string and the corridors' centre line
