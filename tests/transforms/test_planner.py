from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
from tensordict import TensorDict
from torch_geometric.data import Data
from torchrl.envs import Compose, StepCounter, TransformedEnv, check_env_specs

from mirage_tl import load_graph, make_env
from mirage_tl.errors import InputError
from mirage_tl.graph.edits import keep_edges, with_imagined, with_nodes
from mirage_tl.graph.metric import LatentDistance, Metric
from mirage_tl.graph.unconfirmed import with_tolls, without_tolls
from mirage_tl.transforms import Planner
from mirage_tl.transforms.imagined_routes import InverseRoutes, PolicyRoutes
from mirage_tl.transforms.rules import Commit, Radius, Rule, Threshold


class PositionEncoder:
    """The latent is the position, shifted by the proprioception where that is shown."""

    in_keys: ClassVar = ["observation", "achieved_goal", "desired_goal"]

    def encode_task(self, inputs):
        observation, position, goal = (inputs[key] for key in self.in_keys)
        return torch.stack([position + observation, position, goal], dim=-2)


class Straight:
    def imagine(self, start, target):
        return start[:, None] + torch.linspace(0.25, 1, 4)[:, None] * (target - start)[:, None]


def straight_routes():
    return InverseRoutes(Straight())


def line_graph(cut=None, masked=True):
    """Nodes at 0 to 9 on a line, each joined to the next, except after the node `cut`."""
    x = torch.arange(10.0)[:, None]
    edges = torch.tensor([(i, i + 1) for i in range(9) if i != cut]).T
    edges = torch.cat([edges, edges.flip(0)], dim=1)
    weights, masked = torch.ones(edges.shape[1]), torch.tensor(masked)
    graph = Data(x=x, state_x=x, pos=x, edge_index=edges, edge_weight=weights, masked=masked)
    return graph.update({"imagined": torch.zeros_like(weights, dtype=torch.bool)})


def line_planner(rule=None, cut=None, masked=True, **options):
    return Planner(PositionEncoder(), line_graph(cut, masked), rule=rule, **options)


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
    planner = line_planner(Rule(lookahead=2))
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
    planner = line_planner(Threshold(threshold=0.25))
    assert reset(planner, [0], [3.3]) == [1]
    for position, expected in [(0.7, 1), (5, 1), (0.8, 2), (0, 2), (2.2, 3), (2.9, 3.3), (1, 3.3)]:
        assert step(planner, [position], [3.3]) == [expected]


def test_algorithm_1_replans_only_the_environments_whose_goal_changed():
    planner = line_planner(Threshold())
    reset(planner, [0, 0], [9, 9])
    assert step(planner, [6, 6], [9, 2]) == [1, 5]


@pytest.mark.parametrize("settings", [{}, {"cut": 4, "imagine": straight_routes}])
def test_a_partial_reset_or_a_replayed_batch_leaves_other_plans_alone(settings):
    planner, twin = (line_planner(Threshold(), **settings) for _ in range(2))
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
    planner = line_planner(Threshold(), cut=4, imagine=straight_routes)
    assert reset(planner, [0, 0], [8, 3]) == [2, 1]  # the first environment imagines 2, 4, 6, 8
    for position, expected in [(1, 2), (2, 4), (3, 4), (4, 6), (5.1, 6), (6, 7)]:
        assert step(planner, [position, 0], [8, 3]) == [expected, 1]
    assert step(planner, [8, 0], [0, 3]) == [6, 1]  # a new goal, back across the gap


def test_lookahead_skips_imagined_waypoints_that_are_near():
    planner = line_planner(Rule(lookahead=2.5), cut=4, imagine=straight_routes)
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
    above = graph.pos[graph.edge_index, 1] > 0
    return Planner.from_run("umaze", keep_edges(graph, above[0] == above[1]), bridge=model)


@pytest.mark.parametrize("model", ["inverse", "forward"])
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


@pytest.mark.parametrize("model", ["inverse", "forward"])
@pytest.mark.parametrize("goal", [(-4.0, 4.0), (4.0, -4.0)], ids=["a path", "no path"])
def test_one_environment_with_no_batch_plans_as_a_batch_of_one(model, goal):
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
    planner = line_planner(Threshold(max_subgoals=2))
    assert reset(planner, [0], [8.2]) == [1]
    for position, expected in [(0.5, 1), (1, 2), (2, 8.2), (3, 8.2)]:
        assert step(planner, [position], [8.2]) == [expected]
    assert step(planner, [3], [0]) == [2]


def test_the_forward_model_can_roll_the_policy_out_across_a_gap():
    routes = PolicyRoutes(SimpleNamespace(predict=torch.add))
    routes.policy = lambda latent, goal, goal_latent: (goal - latent).clamp(-0.4, 0.4)
    planner = line_planner(Threshold(), cut=4, imagine=lambda: routes)
    assert reset(planner, [0, 9, 0], [8, 0, 3]) == [2, 7, 1]  # a waypoint every five steps
    assert step(planner, [2, 7, 0], [8, 0, 3]) == [4, 5, 1]


def test_nodes_with_keys_are_found_in_goal_space():
    planner = line_planner()
    planner.x, planner.key = planner.x.flip(0), planner.goals  # latents that would mislead
    assert reset(planner, [0], [9]) == [2]


def test_commit_holds_a_subgoal_for_its_steps_and_then_bars_it():
    planner = line_planner(Commit(lookahead=2, pace=1))
    assert reset(planner, [0, 0], [9, 9]) == [2, 2]
    assert step(planner, [0, 3], [9, 9]) == [2, 2]
    assert step(planner, [0, 3], [9, 9]) == [2, 2]
    assert step(planner, [0, 3], [9, 9]) == [4, 5]  # the first is stuck, and 2 is barred
    assert step(planner, [0, 3], [9, 0]) == [4, 1]


def test_goals_on_the_host_are_located_by_a_planner_on_any_device(device):
    planner = Planner.from_run("umaze")
    positions = planner.goals[::20].clone()
    nodes = planner.to(device).locate(positions)
    assert (planner.goals.cpu()[nodes] - positions).norm(dim=-1).max() < 0.5
    assert nodes.is_cpu


def test_a_runs_planner_can_be_given_another_source():
    assert Planner.from_run("umaze").key is None
    assert Planner.from_run("umaze", source="motion").key is not None


def test_no_subgoal_lies_beyond_the_source_of_a_jump():
    graph = line_graph()
    graph.jump = (graph.edge_index == torch.tensor([[4], [5]])).all(0)
    planner = Planner(PositionEncoder(), graph, rule=Rule(lookahead=3))
    assert reset(planner, [3, 4, 5, 6], [9, 9, 9, 0]) == [4, 4, 8, 3]


class EvenNodes(Rule):
    def choose(self, where, last):
        node = where.aim(where.here)
        return {"node": node + node % 2, "aims_at_goal": node == where.target}


class Stretched(Metric):
    factor: float = 1.0

    def point(self, goal, latent):
        return self.factor * goal


def test_a_users_rule_chooses_the_subgoal():
    assert reset(line_planner(EvenNodes(lookahead=1)), [0, 1, 4], [9, 9, 5.2]) == [2, 2, 5.2]


def test_a_users_metric_measures_the_look_ahead():
    assert reset(line_planner(Rule(lookahead=2), metric=Stretched(factor=0.5)), [0], [9]) == [4]


def test_a_radius_looks_past_a_path_that_doubles_back():
    graph = line_graph()
    places = torch.tensor([0.0, -1, 0.1, 1, 2.5, 4, 5, 6, 7, 8])
    graph.x = graph.state_x = graph.pos = places[:, None]
    along, straight = (
        Planner(PositionEncoder(), graph, rule=rule(lookahead=2)) for rule in (Rule, Radius)
    )
    assert reset(along, [0], [8]) == [0.1]
    assert reset(straight, [0, 4, 7, 2.5], [8, 8, 8.2, 0]) == [2.5, 6, 8.2, 0.1]


class Doubling:
    """For states with no position. A goal is a whole observation."""

    in_keys: ClassVar = ["observation", "desired_goal"]

    def encode_task(self, inputs):
        state, goal = (2 * inputs[key].flatten(-2)[..., :1] for key in self.in_keys)
        return torch.stack([state, state, goal], dim=-2)


def test_without_positions_it_measures_between_latents_and_gives_whole_observations():
    graph = line_graph(masked=False)
    graph.observation, graph.x = graph.pop("pos")[..., None].expand(-1, 2, 3), 2 * graph.x
    planner = Planner(Doubling(), graph, rule=Rule(lookahead=6))
    assert isinstance(planner.metric, LatentDistance)
    state, goal = (torch.tensor(v).view(2, 1, 1).expand(2, 2, 3) for v in ([1.1, 7], [9, 8.2]))
    result = planner(TensorDict(observation=state, desired_goal=goal, batch_size=[2]))
    torch.testing.assert_close(result["subgoal"], torch.stack([graph.observation[4], goal[1]]))


@pytest.mark.parametrize(("cut", "subgoal"), [(None, 1), (4, -0.4)], ids=["a route", "none"])
def test_a_robot_beside_an_unconfirmed_bridge_takes_it_only_for_want_of_a_route(cut, subgoal):
    """The bridge leaves the line's first node outwards, and promises a short way to its last."""
    graph, points = line_graph(cut), torch.tensor([[-0.2], [-0.4]])
    graph.bridge = torch.zeros(10, dtype=torch.long)
    graph = with_nodes(graph, {"x": points, "pos": points, "bridge": torch.ones(2).long()})
    graph = with_imagined(graph, torch.tensor([[0, 10, 11], [10, 11, 9]]), torch.ones(3))

    def aim(graph):
        return reset(Planner(PositionEncoder(), graph, rule=Threshold()), [-0.2], [9])

    assert aim(with_tolls(graph)) == [subgoal]
    assert aim(without_tolls(with_tolls(graph))) == [-0.4]


def test_a_planner_on_another_robot_is_refused():
    with pytest.raises(InputError, match=r"observation has the shape \(4,\).*another robot"):
        TransformedEnv(make_env("umaze", 2, robot="point"), Planner.from_run("umaze")).reset()


@pytest.mark.parametrize(
    ("widths", "fault"),
    [
        ((45, 2, 2), r"observation has the shape \(45,\)"),
        ((27, 3, 3), "achieved_goal has"),
        ((27, 2), "desired_goal is missing"),
    ],
)
def test_so_are_wider_states_other_goals_and_no_goal(widths, fault):
    state = dict(zip(PositionEncoder.in_keys, map(torch.zeros, widths), strict=False))
    with pytest.raises(InputError, match=fault):
        Planner.from_run("umaze")(TensorDict(state))
