import json
import pickle
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import CatFrames, Compose, ObservationNorm, Transform, TransformedEnv
from torchrl.envs.transforms import ModuleTransform

import mirage_tl
from mirage_tl import Agent
from mirage_tl.cli import main
from mirage_tl.errors import InputError
from mirage_tl.evaluation.score import Evaluation, summarise
from mirage_tl.maze.reference import make_reference_env
from mirage_tl.maze.task import MazeTask
from mirage_tl.models.networks import PolicyNetwork
from mirage_tl.runs.config import load_config
from mirage_tl.runs.run import SHIPPED, Run
from mirage_tl.transforms import Planner
from mirage_tl.transforms.base import ClipAction
from mirage_tl.transforms.monitor import StallTest


@pytest.fixture(scope="module")
def agent():
    return mirage_tl.load("umaze")


@pytest.fixture(scope="module")
def observation():
    return make_reference_env(MazeTask()).reset(seed=0)[0]


def test_the_shipped_agent_is_small():
    assert sum(file.stat().st_size for file in (SHIPPED / "umaze").iterdir()) < 3e6


@pytest.mark.parametrize("backend", ["mujoco", "gymnasium"])
def test_the_shipped_agent_reaches_twelve_goals(agent, backend):
    metrics = summarise(Evaluation(episodes=6).play(agent, MazeTask(), 1, backend))
    assert metrics["goals_mean"] >= 12
    assert metrics["episodes"] == 6


def test_the_shipped_graph_crosses_no_wall():
    graph = mirage_tl.load_graph("umaze")
    start, end = graph.pos[graph.edge_index]
    x, y = torch.lerp(start, end, torch.linspace(0, 1, 50).view(-1, 1, 1)).unbind(-1)
    assert not ((x < 2) & (y.abs() < 2)).any()
    assert graph.edge_weight.shape == graph.imagined.shape == (graph.num_edges,)


def test_act_gives_the_commands_that_the_environment_transforms_give(agent):
    env = mirage_tl.make_env("umaze", 4, backend="mujoco", seed=0)
    env = TransformedEnv(env, agent.make_transforms())
    rollout = env.rollout(150, agent.actor)
    assert rollout["next", "reward"].any()  # so goals change on the way
    agent.reset()
    for state in rollout.unbind(1):
        expected = env.transform.inv(state)["action"]
        np.testing.assert_allclose(agent.act(state.numpy()), expected, atol=1e-5)


def test_act_takes_one_or_many_of_either_width(agent, observation):
    single = agent.act(observation)
    assert (single.shape, single.dtype) == ((8,), np.float32)
    assert np.abs(single).max() <= 1
    narrow = observation | {"observation": observation["observation"][:27].tolist()}
    np.testing.assert_array_equal(agent.act(narrow), single)
    batch = {key: np.tile(value, (2, 3, 1)) for key, value in observation.items()}
    np.testing.assert_allclose(agent.act(batch), np.tile(single, (2, 3, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": np.zeros(29)}, r"\(29,\), not \(27,\) or \(105,\)"),
        ({"desired_goal": np.zeros((3, 2))}, "desired_goal has the shape"),
        ({"achieved_goal": [np.nan, 0]}, "achieved_goal holds NaN"),
    ],
)
def test_act_names_a_bad_observation(agent, observation, change, message):
    with pytest.raises(InputError, match=message):
        agent.act(observation | change)


def test_act_refuses_what_reset_returns_whole(agent, observation):
    with pytest.raises(InputError, match="dictionary with the keys"):
        agent.act((observation, {}))


def test_an_unknown_agent_is_named():
    with pytest.raises(InputError, match="did you mean umaze"):
        mirage_tl.load("u-maze")


@pytest.mark.parametrize(("name", "goals"), [("umaze-latent", 11), ("umaze-latent-readout", 10)])
def test_the_latent_agents_walk_the_reference_maze_on_latents_alone(name, goals):
    agent = mirage_tl.load(name)
    assert agent.actor.in_keys == ["latent", "subgoal_latent", "goal_latent"]
    assert Run.open(name).description("policy") == load_config(name)["policy"]
    episodes = Evaluation(episodes=6).play(agent, MazeTask(), 1, "gymnasium")
    assert summarise(episodes)["goals_mean"] >= goals


def test_nothing_but_a_perceptron_stands_between_umaze_latents_latents_and_its_action():
    agent = mirage_tl.load("umaze-latent")
    assert [type(each) for each in agent.make_transforms()] == [Planner, ClipAction]
    assert type(agent.actor.module) is PolicyNetwork


def test_the_shipped_giant_agent_solves_the_reference_tasks(capsys):
    assert (
        main(["eval", "ogbench-giant", "--backend", "gymnasium", "--episodes", "2", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["success_by_task"] == [1, 1]


@pytest.mark.parametrize("name", ["umaze", "umaze-latent", "umaze-latent-readout"])
def test_single_actions_are_those_of_the_transforms_and_survive_pickling(name):
    agent = mirage_tl.load(name)
    env = TransformedEnv(mirage_tl.make_env("umaze", 12, device="cpu"), agent.make_transforms())
    rollout = env.rollout(3, agent.actor)
    commands = env.transform.inv(rollout)["action"].flatten(0, 1)
    states = [state.numpy() for state in rollout.reshape(-1)]
    np.testing.assert_allclose([agent.act(state) for state in states], commands, atol=1e-4)
    copied = pickle.loads(pickle.dumps(agent))
    np.testing.assert_allclose(copied.act(states[5]), commands[5], atol=1e-4)


def test_a_flat_state_and_a_goal_do_for_the_dictionary(agent, observation):
    state = np.concatenate([observation["achieved_goal"], observation["observation"][:27]])
    goal, expected = observation["desired_goal"], agent.act(observation)
    np.testing.assert_array_equal(agent.act(state, goal), expected)
    np.testing.assert_array_equal(agent.act(state, np.concatenate([goal, state[2:]])), expected)
    elsewhere = observation | {"desired_goal": observation["achieved_goal"] + 0.5}
    np.testing.assert_array_equal(agent.act(elsewhere, goal), expected)
    assert np.abs(agent.act(elsewhere) - expected).max() > 0.01


def test_a_plan_goes_round_the_wall_along_the_graphs_edges(agent, observation):
    start = observation | {"achieved_goal": np.array([-4.0, 4])}
    route, graph = agent.plan(start, [-4, -4]), agent.planner.graph
    np.testing.assert_allclose(route.positions[[0, -1]], [[-4, 4], [-4, -4]], atol=0.5)
    assert route.positions[:, 0].max() > 2
    weights = dict(
        zip(map(tuple, graph.edge_index.T.tolist()), graph.edge_weight.numpy(), strict=True)
    )
    assert route.cost == pytest.approx(sum(weights[hop] for hop in pairwise(route.nodes)), 1e-4)
    assert len(route.imagined) + 1 == len(route.latents) == len(route.states)
    both = agent.plan(
        {key: np.stack([each] * 2) for key, each in start.items()}, [[-4, -4], [-4, 4]]
    )
    assert both[0].nodes.tolist() == route.nodes.tolist()
    assert both[1].cost == 0


class Drift(Transform):
    """With memory: it shifts the features a little more with each step of an episode."""

    def _reset(self, tensordict, tensordict_reset):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        fresh = torch.zeros(*tensordict_reset.shape, 1)
        self.age = fresh if mask is None else torch.where(mask, fresh, self.age)
        return self._call(tensordict_reset)

    def _step(self, tensordict, next_tensordict):
        self.age = self.age + 1
        return self._call(next_tensordict)

    def _call(self, next_tensordict):
        return next_tensordict.set("body_state", next_tensordict["body_state"] + 0.05 * self.age)


def smoothed():
    """The mean of the last three features."""
    frames = CatFrames(3, -1, ["body_state"], ["frames"], padding="same")
    mean = TensorDictModule(
        lambda frames: frames.unflatten(-1, (3, -1)).mean(-2), ["frames"], ["body_state"]
    )
    return [frames, ModuleTransform(module=mean)]


OWN_TRANSFORMS = {
    "norm": lambda: [ObservationNorm(0.1, 0.9, ["body_state"])],
    "inverse": lambda: [ObservationNorm(0.0, 2.0, [], [], ["action"], ["action"])],
    "frames": smoothed,
    "memory": lambda: [Drift()],
    "nested": lambda: [Compose(Drift(), ObservationNorm(0.1, 0.9, ["body_state"]))],
}


def assert_acts_as_in_torchrl(agent, transforms, single=False):
    """Over staggered episodes, so that some environments restart while the others go on."""
    base = MazeTask(episode_steps=20).env(1 if single else 4, "cpu", seed=0, stagger=True)
    commands, advance = [], base._advance
    base._advance = lambda action, moving: commands.append(action) or advance(action, moving)
    rollout = TransformedEnv(base, transforms).rollout(30, agent.actor, break_when_any_done=False)
    rows, actions = 0 if single else slice(None), []
    for state in rollout.unbind(1):
        actions.append(agent.act(state[rows].numpy()))
        agent.reset(state["next", "done"][rows, 0].numpy())
    np.testing.assert_allclose(actions, torch.stack(commands)[:, rows], atol=1e-4)
    return np.array(actions)


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("name", OWN_TRANSFORMS)
def test_a_users_torchrl_transform_runs_in_act_as_in_an_environment(agent, name, single):
    own = Agent(agent.policy, agent.planner, agent.robot)
    plain = assert_acts_as_in_torchrl(own, own.make_transforms(), single)
    transforms = own.make_transforms()
    for chain in (own.transforms, transforms):
        for each in OWN_TRANSFORMS[name]():
            chain.append(each)
    assert np.abs(assert_acts_as_in_torchrl(own, transforms, single) - plain).max() > 0.1


def test_so_does_one_that_a_policy_brings(agent, monkeypatch):
    frame = agent.policy.transforms
    monkeypatch.setattr(agent.policy, "transforms", lambda: [*frame(), Drift(), *smoothed()])
    own = Agent(agent.policy, agent.planner, agent.robot)
    assert assert_acts_as_in_torchrl(own, own.make_transforms()).shape == (30, 4, 8)


@pytest.mark.parametrize("memory", ["commit", "threshold", "monitor"])
def test_a_masked_reset_restarts_only_those_plans_of_a_planner_with_memory(agent, memory):
    if memory == "monitor":
        planner = Planner(
            agent.planner.encoder, agent.planner.graph, stall=StallTest(2, agent.robot.has_fallen)
        )
    else:
        planner = Planner.from_run("umaze", mode=memory)
    own = Agent(agent.policy, planner, agent.robot)
    assert not own.planner.is_pure
    assert_acts_as_in_torchrl(own, own.make_transforms())
    with pytest.raises(InputError, match="mask must be booleans"):
        own.reset([0, 2])


@pytest.mark.parametrize(("key", "name"), [("achieved_goal", "state"), ("desired_goal", "goal")])
def test_it_says_once_that_a_state_or_a_goal_is_outside_its_data(agent, observation, key, name):
    own = Agent(agent.policy, agent.planner, agent.robot)
    with warnings.catch_warnings(record=True, action="always") as caught:
        own.act(mirage_tl.make_env("umaze", 500, device="cpu").reset().numpy())
        own.act(observation)
        for _ in range(40):
            own.act(observation | {key: np.array([10.0, 6])})
    (warning,) = (each for each in caught if "outside the data" in str(each.message))
    assert f"the {name} at [10.  6.]" in str(warning.message)
    assert warning.filename == __file__


def test_actions_are_in_the_environments_own_range(agent, observation):
    own = Agent(agent.policy, agent.planner, agent.robot)
    own.specs = own.specs.with_action_range(2, 3)
    for seen in (observation, {key: each[None] for key, each in observation.items()}):
        np.testing.assert_allclose(own.act(seen), 2.5 + agent.act(seen) / 2, atol=1e-6)
