import json
import pickle

import numpy as np
import pytest
import torch
from torchrl.envs import TransformedEnv

import mirage_tl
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
    metrics = summarise(Evaluation(episodes=12).play(agent, MazeTask(), 1, backend))
    assert metrics["goals_mean"] >= 12
    assert metrics["episodes"] == 12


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


@pytest.mark.parametrize(("name", "goals"), [("umaze-latent", 7), ("umaze-latent-readout", 10)])
def test_the_latent_agents_walk_the_reference_maze_on_latents_alone(name, goals):
    agent = mirage_tl.load(name)
    assert agent.actor.in_keys == ["latent", "subgoal_latent", "goal_latent"]
    assert Run.open(name).description("policy") == load_config(name)["policy"]
    episodes = Evaluation(episodes=12).play(agent, MazeTask(), 1, "gymnasium")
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
