import math

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose, TransformedEnv, check_env_specs

from mirage_tl import make_env
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.robots import Ant
from mirage_tl.runs.run import Run
from mirage_tl.transforms import (
    BodyFrame,
    Compass,
    ProgressReward,
    RandomHeading,
    VisitedPlaces,
)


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


def test_the_training_environment_matches_its_specs():
    policy, planner, robot, task = map(
        Run.open("umaze").get, ("policy", "planner", "robot", "task")
    )
    check_env_specs(policy.training_env(task, policy.all_transforms(planner, robot), 3))


@pytest.fixture
def env():
    transforms = RandomHeading(2, mean_steps=10), BodyFrame(Ant()), ProgressReward(Ant())
    return TransformedEnv(make_env("umaze", 16, device="cpu", seed=0), Compose(*transforms))


def test_there_is_one_reward_key(env):
    assert env.reward_key == "reward"


def test_an_action_alone_is_turned_from_the_frame_that_was_last_observed(env):
    state, action = env.reset(), env.action_spec.rand()
    assert state["symmetry"].any()
    commands = env.transform.inv(TensorDict(action=action, batch_size=[16]))["action"]
    assert torch.equal(commands, Ant().from_body_frame(action, state["symmetry"].long()))
    assert not torch.equal(env.rand_step()["next", "observation"], state["observation"])


def test_environments_that_a_step_leaves_out_keep_their_subgoals_and_earn_nothing(env):
    env.transform[0].mean_steps, env.transform[2].effort_penalty = 1, 1.0
    state, stepped = env.rand_action(env.reset()), torch.arange(16) < 8
    after = env.step(state.copy().set("_step", stepped))["next"]
    assert torch.equal((after["subgoal"] != state["subgoal"]).any(-1), stepped)
    assert torch.equal(after["reward"][:, 0] != 0, stepped)


def test_a_teleport_earns_no_progress():
    before = TensorDict(achieved_goal=torch.zeros(2, 2), subgoal=torch.tensor([[3.0, 4]] * 2))
    after = outcome([[3.0, 4]] * 2, [[1.0, 0, 0, 0]] * 2, [0.0] * 2)
    before["action"], after["teleported"] = torch.zeros(2, 8), torch.tensor([[False], [True]])
    assert ProgressReward(Ant())._step(before, after)["reward"][:, 0].tolist() == [5, 0]


def test_a_replay_buffer_keeps_the_actions_and_gains_the_body_state(env):
    steps = env.rollout(3).flatten()
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(48), transform=BodyFrame(Ant()))
    buffer.extend(steps.exclude("body_state"))
    assert torch.equal(buffer.storage[:]["action"], steps["action"])
    sample = buffer.sample(8)
    torch.testing.assert_close(sample["body_state"], steps["body_state"][sample["index"]])


def test_planning_and_the_training_reward_never_see_the_walls(monkeypatch):
    """With every view of the layout broken, a point that follows subgoals still rounds the U."""
    run = Run.open("umaze")
    run.config["env"].update(maze=None, robot="ant")

    def forbidden(*arguments):
        raise AssertionError("the learner read the maze's layout")

    monkeypatch.setattr(Maze, "__getattribute__", forbidden)
    monkeypatch.setattr("mirage_tl.maze.grid.LAYOUTS", None)
    transforms = run.get("planner"), BodyFrame(Ant()), ProgressReward(Ant())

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


def test_the_sparse_reward_is_the_tasks_own_and_a_fall_ends_nothing():
    upright, flipped = [1.0, 0, 0, 0], [0.0, 1, 0, 0]
    before = outcome([[0.0, 0]] * 3, [upright, upright, flipped], [0.0] * 3)
    before.update({"subgoal": torch.ones(3, 2), "action": torch.ones(3, 8)})
    after = outcome([[1.0, 1]] * 3, [upright, flipped, flipped], [1.0, 0, 0])
    after = ProgressReward(Ant(), 1, 0, per_metre=0, end_at_fall=False)._step(before, after)
    assert after["reward"][:, 0].tolist() == [1, 0, 0]
    assert after["fallen"][:, 0].tolist() == [False, True, False]
    assert not after["done"].any()


def test_places_are_other_robots_positions_held_until_reached_or_too_old():
    places = VisitedPlaces(2, radius=0.5, most_steps=2)
    start = torch.tensor([[0.0, 0], [3, 0]]).repeat(50, 1)

    def subgoals(position):
        return places._call(TensorDict(achieved_goal=position, batch_size=[100]))["subgoal"]

    first = subgoals(start)
    assert (first == start.roll(1, 0)).all(-1).float().mean() > 0.95
    moved = start + torch.tensor([0.0, 1])
    moved[0] = first[0]
    second = subgoals(moved)
    assert (second != first).any(-1).tolist() == [True] + [False] * 99
    assert torch.equal(subgoals(moved)[1:], first[1:])
    assert (subgoals(moved)[1:] != first[1:]).any(-1).float().mean() > 0.9


def test_a_frame_that_is_not_aimed_tells_nothing_of_the_subgoal():
    state = outcome([[1.0, 2]] * 2, [[0.8, 0, 0, 0.6]] * 2, [0.0] * 2)
    state["subgoal"] = torch.tensor([[5.0, 2], [1, 1]])
    blind, aimed = (BodyFrame(Ant(), aimed=each)(state.copy()) for each in (False, True))
    for key in ("body_state", "symmetry"):
        assert torch.equal(*blind[key])
        assert not torch.equal(*aimed[key])
    assert not BodyFrame(Ant(), symmetric=False)(state.copy())["symmetry"].any()
    assert Compass(2)(state)["bearing"].tolist() == [[1, 0, 3], [0, -1, 1]]
