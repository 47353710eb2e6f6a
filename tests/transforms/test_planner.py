import pytest
import torch
from tensordict import TensorDict
from torch_geometric.data import Data
from torchrl.envs import Compose, StepCounter, TransformedEnv, check_env_specs

from mirage_tl import load_graph, make_env
from mirage_tl.config import PlannerConfig
from mirage_tl.errors import InputError
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.transforms import Planner


class PositionEncoder(torch.nn.Module):
    """The latent is the position, shifted by the proprioception where that is shown."""

    def __init__(self):
        super().__init__()
        self.sizes = {"observation": 1}

    encode_task = Encoder.encode_task

    def forward(self, state, masked):
        return state[..., 1:] + state[..., :1] * ~masked


class StraightBridge(InverseModel):
    def __init__(self):
        torch.nn.Module.__init__(self)

    def imagine(self, start, target):
        return start[:, None] + torch.linspace(0.25, 1, 4)[:, None] * (target - start)[:, None]


def line_planner(cut=None, bridge=None, masked=True, **settings):
    """Nodes at 0 to 9 on a line, each joined to the next, except after the node `cut`."""
    x = torch.arange(10.0)[:, None]
    edges = torch.tensor([(i, i + 1) for i in range(9) if i != cut]).T
    edges = torch.cat([edges, edges.flip(0)], dim=1)
    weights, masked = torch.ones(edges.shape[1]), torch.tensor(masked)
    graph = Data(x=x, state_x=x, pos=x, edge_index=edges, edge_weight=weights, masked=masked)
    return Planner(PositionEncoder(), graph, PlannerConfig(**settings), bridge)


def states(positions, goals, proprioception=0.0):
    position, goal = (torch.tensor(each, dtype=torch.float)[:, None] for each in (positions, goals))
    observation = torch.full_like(position, proprioception)
    values = {"observation": observation, "achieved_goal": position, "desired_goal": goal}
    return TensorDict(values, [len(position)])


def subgoals(result):
    return pytest.approx(result["subgoal"][:, 0].tolist())


def reset(planner, positions, goals, mask=None):
    request = TensorDict(batch_size=[len(goals)])
    if mask:
        request["_reset"] = torch.tensor(mask)[:, None]
    return subgoals(planner._reset(request, states(positions, goals)))


def step(planner, positions, goals):
    return subgoals(planner._step(None, states(positions, goals)))


def test_lookahead_aims_along_the_path_then_at_the_goal():
    planner = line_planner(lookahead=2)
    assert reset(planner, [0.1, 8.2, 4, 5], [9, 0, 5.8, 5.2]) == [2, 6, 5.8, 5.2]
    assert step(planner, [3.9, 8.2, 4, 5], [9, 9.3, 0, 5.2]) == [6, 9.3, 2, 5.2]


def test_the_latents_are_of_the_state_the_subgoal_and_the_goal():
    result = line_planner()(states([1, 7.9], [6.2, 9.1], proprioception=0.25))
    assert result["latent"][:, 0].tolist() == pytest.approx([1.25, 8.15])
    assert result["subgoal_latent"][:, 0].tolist() == pytest.approx([3, 9.1])
    assert result["goal_latent"][:, 0].tolist() == pytest.approx([6.2, 9.1])


@pytest.mark.parametrize(("masked", "expected"), [(True, 3), (False, 5)])
def test_the_state_is_snapped_by_the_kind_of_latent_that_was_clustered(masked, expected):
    assert subgoals(line_planner(masked=masked)(states([1], [9], proprioception=2))) == [expected]


def test_algorithm_1_holds_each_subgoal_until_within_delta():
    planner = line_planner(mode="threshold", threshold=0.25)
    assert reset(planner, [0], [3.3]) == [1]
    for position, expected in [(0.7, 1), (5, 1), (0.8, 2), (0, 2), (2.2, 3), (2.9, 3.3), (1, 3.3)]:
        assert step(planner, [position], [3.3]) == [expected]


def test_algorithm_1_replans_only_the_worlds_whose_goal_changed():
    planner = line_planner(mode="threshold")
    reset(planner, [0, 0], [9, 9])
    assert step(planner, [6, 6], [9, 2]) == [1, 5]


@pytest.mark.parametrize("settings", [{}, {"cut": 4, "bridge": StraightBridge()}])
def test_a_partial_reset_or_a_replayed_batch_leaves_other_plans_alone(settings):
    planner, twin = (line_planner(mode="threshold", **settings) for _ in range(2))
    for each in (planner, twin):
        reset(each, [0, 0], [8, 8])
    reset(planner, [7, 7], [8, 5], mask=[True, False])  # the second row is not to be believed
    planner(states([1, 2, 3], [0, 0, 0]))
    held = twin._step(None, states([3, 3], [8, 8]))["subgoal"][1].item()
    assert step(planner, [3, 3], [8, 8]) == [8, held]
    assert held < 3


def test_without_a_path_or_a_bridge_it_aims_at_the_goal():
    assert reset(line_planner(cut=4), [0, 0], [8.2, 4]) == [8.2, 2]


def test_an_imagined_route_is_followed_until_the_graph_has_a_path():
    planner = line_planner(cut=4, bridge=StraightBridge(), mode="threshold")
    assert reset(planner, [0, 0], [8, 3]) == [2, 1]  # the first world imagines 2, 4, 6, 8
    for position, expected in [(1, 2), (2, 4), (3, 4), (4, 6), (5.1, 6), (6, 7)]:
        assert step(planner, [position, 0], [8, 3]) == [expected, 1]
    assert step(planner, [8, 0], [0, 3]) == [6, 1]  # a new goal, back across the gap


def test_lookahead_skips_imagined_waypoints_that_are_near():
    planner = line_planner(cut=4, bridge=StraightBridge(), lookahead=2.5)
    assert reset(planner, [0], [8]) == [4]
    assert step(planner, [2], [8]) == [6]
    assert step(planner, [5], [8]) == [8]


@pytest.mark.parametrize("mode", ["lookahead", "threshold"])
def test_it_composes_with_other_transforms(mode, device):
    transform = Compose(StepCounter(3), Planner.from_run("umaze", mode=mode))
    env = TransformedEnv(make_env("umaze", 4, device=device), transform)
    check_env_specs(env)
    rollout = env.rollout(7, break_when_any_done=False)
    assert (rollout["subgoal"] - rollout["achieved_goal"]).norm(dim=-1).max() < 4


def planner_on_a_cut_graph(model):
    graph = load_graph("umaze")
    above = graph.pos[:, 1] > 0
    graph = graph.edge_subgraph(above[graph.edge_index[0]] == above[graph.edge_index[1]])
    return Planner(Encoder.from_run("umaze"), graph, PlannerConfig(), model.from_run("umaze"))


@pytest.mark.parametrize("model", [InverseModel, ForwardModel])
def test_trained_world_models_bridge_a_cut_in_a_real_graph(model):
    planner = planner_on_a_cut_graph(model)
    state = TensorDict(observation=torch.zeros(1, 27), batch_size=[1])
    position, goal = torch.tensor([[4.0, 2.5]]), torch.tensor([[3.0, -4]])
    aims = []
    for _ in range(40):  # a point that moves straight at each subgoal
        aims.append(
            planner._call(state.update({"achieved_goal": position, "desired_goal": goal}))[
                "subgoal"
            ]
        )
        position = position + (aims[-1] - position).renorm(2, 0, 0.25)
    assert (aims[0] - goal).norm() > 1.5  # a waypoint, not the goal
    assert aims[0][0, 1] < 2.5
    torch.testing.assert_close(position, goal)


@pytest.mark.parametrize("model", [InverseModel, ForwardModel])
@pytest.mark.parametrize("goal", [(-4.0, 4.0), (4.0, -4.0)], ids=["a path", "no path"])
def test_one_world_with_no_batch_plans_as_a_batch_of_one(model, goal):
    state = TensorDict(
        observation=torch.zeros(105).double(),
        achieved_goal=torch.tensor([4.0, 3]).double(),
        desired_goal=torch.tensor(goal).double(),
    )
    planner = planner_on_a_cut_graph(model)
    assert torch.equal(planner(state.copy())["subgoal"], planner(state[None])["subgoal"][0])


def test_a_misspelt_change_is_named():
    with pytest.raises(InputError, match="did you mean lookahead"):
        Planner.from_run("umaze", look_ahead=1)


def test_algorithm_1_aims_at_the_goal_after_the_most_subgoals():
    planner = line_planner(mode="threshold", max_subgoals=2)
    assert reset(planner, [0], [8.2]) == [1]
    for position, expected in [(0.5, 1), (1, 2), (2, 8.2), (3, 8.2)]:
        assert step(planner, [position], [8.2]) == [expected]
    assert step(planner, [3], [0]) == [2]


class Glide(ForwardModel):
    def __init__(self):
        torch.nn.Module.__init__(self)

    def predict(self, latent, action):
        return latent + action


def test_the_forward_model_can_roll_the_policy_out_across_a_gap():
    planner = line_planner(cut=4, bridge=Glide(), mode="threshold", forward_actions="policy")
    planner.policy = lambda latent, goal, goal_latent: (goal - latent).clamp(-0.4, 0.4)
    assert reset(planner, [0, 9, 0], [8, 0, 3]) == [2, 7, 1]  # a waypoint every five steps
    assert step(planner, [2, 7, 0], [8, 0, 3]) == [4, 5, 1]


def test_nodes_with_keys_are_found_in_goal_space():
    planner = line_planner()
    planner.x, planner.key = planner.x.flip(0), planner.pos  # latents that would mislead
    assert reset(planner, [0], [9]) == [2]


def test_commit_holds_a_subgoal_for_its_steps_and_then_bars_it():
    planner = line_planner(mode="commit", lookahead=2, pace=1)
    assert reset(planner, [0, 0], [9, 9]) == [2, 2]
    assert step(planner, [0, 3], [9, 9]) == [2, 2]
    assert step(planner, [0, 3], [9, 9]) == [2, 2]
    assert step(planner, [0, 3], [9, 9]) == [4, 5]  # the first is stuck, and 2 is barred
    assert step(planner, [0, 3], [9, 0]) == [4, 1]


def test_goals_on_the_host_are_located_by_a_planner_on_any_device(device):
    planner = Planner.from_run("umaze")
    positions = planner.pos[::20].clone()
    nodes = planner.to(device).locate(positions)
    assert (planner.pos.cpu()[nodes] - positions).norm(dim=-1).max() < 0.5
    assert nodes.is_cpu


def test_a_runs_planner_can_be_given_another_source():
    assert Planner.from_run("umaze").key is None
    assert Planner.from_run("umaze", source="motion").key is not None
