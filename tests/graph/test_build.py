import math
from types import SimpleNamespace

import pytest
import torch
from scipy.cluster.vq import kmeans2, vq
from tensordict import TensorDict

from mirage_tl.errors import InputError
from mirage_tl.graph.kmeans import kmeans, nearest
from mirage_tl.graph.metric import Euclidean
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.graph.unconfirmed import count_routes
from mirage_tl.maze.clearance import ClearanceGraphBuilder, exposure


def build(position, episode=None, action=None, encoded=None, device="cpu", **settings):
    """The graph of [rows, goal] positions, which are their own latents unless others are given."""
    episode = torch.zeros(len(position)) if episode is None else episode
    rows = {"observation": position, "achieved_goal": position, "episode": episode}
    data = TensorDict(rows | {"action": position if action is None else action}, [len(position)])
    latents = (position if encoded is None else encoded).to(device)
    encoder = SimpleNamespace(encode_rows=lambda *_, **__: latents)
    usual = {"span": 1, "even": False, "clearance": 1.25, "exposure_cost": 0}
    return ClearanceGraphBuilder(**usual | settings).build(data, encoder, Euclidean(), device)


def test_nearest_agrees_with_scipy(device):
    points, centroids = torch.randn(6000, 5).double(), torch.randn(300, 5).double()
    found = nearest(points.to(device).view(2, 3000, 5), centroids.to(device))
    assert found.flatten().tolist() == vq(points.numpy(), centroids.numpy())[0].tolist()


def test_kmeans_finds_separate_blobs(device):
    blobs = 10 * torch.eye(6)[:, None] + 0.1 * torch.randn(6, 50, 6)
    centroids = kmeans(blobs.flatten(0, 1).to(device), 6, iterations=3).cpu()
    torch.testing.assert_close(centroids[centroids.argmax(0)], blobs.mean(1))


def test_kmeans_is_as_tight_as_scipys():
    points = torch.rand(5000, 3)
    theirs = kmeans2(points.numpy(), 50, iter=25, minit="++", seed=0)[0]
    ours, theirs = (vq(points.numpy(), c)[1] ** 2 for c in (kmeans(points, 50, 25).numpy(), theirs))
    assert ours.sum() < 1.03 * theirs.sum()


def edges_of(device="cpu", **settings):
    """Two episodes on a line: 0 → 0 → 1 → 3, then 7 → 3. Returns edges by their ends' positions."""
    position = torch.tensor([0.0, 0, 1, 3, 7, 3])[:, None]
    action, episode = torch.tensor([1.0, 2, 3, 0, 5, 0])[:, None], torch.tensor([0, 0, 0, 0, 1, 1])
    graph = build(position, episode, action, device=device, **{"nodes": 4} | settings)
    assert graph.validate()
    assert torch.equal(graph.imagined, graph.edge_count == 0)
    ends = graph.pos[graph.edge_index.T, 0].tolist()
    details = torch.stack([graph.edge_weight, graph.edge_count, graph.edge_action[:, 0]], dim=1)
    return dict(zip(map(tuple, ends), details.tolist(), strict=True))


def test_edges_are_observed_transitions_and_never_cross_an_episodes_end(device):
    assert edges_of(device, directed=True) == {
        (0, 1): [1, 1, 2],
        (1, 3): [2, 1, 3],
        (7, 3): [4, 1, 5],
    }


@pytest.mark.parametrize("span", [2, 50])
def test_a_longer_span_adds_shortcuts_within_an_episode(span):
    assert edges_of(directed=True, span=span) == edges_of(directed=True) | {(0, 3): [3, 1, 2]}


def test_a_reverse_that_nobody_walked_has_the_weight_but_no_action():
    edges = edges_of()
    assert len(edges) == 6
    assert edges[3, 7] == [4, 0, 0]


def test_an_edge_that_was_walked_too_seldom_is_left_out():
    position = torch.tensor([0.0, 1, 0, 1, 9, 1, 0])[:, None]
    graph = build(position, nodes=3, min_count=2)
    assert sorted(graph.pos[graph.edge_index.T, 0].tolist()) == [[0, 1], [1, 0]]
    assert graph.edge_count.tolist() == [2, 2]


def test_without_latents_goal_space_is_clustered():
    position, latents = torch.tensor([[0.0], [1], [10], [11]]), torch.tensor([[0.0], [8], [2], [8]])
    graph = build(position, encoded=latents, nodes=2, latents="none")
    assert sorted(torch.cat([graph.key, graph.x], dim=1).tolist()) == [[0.5, 4], [10.5, 5]]


def test_unit_weights():
    assert {details[0] for details in edges_of(weights="unit").values()} == {1}


def test_exposure_raises_the_cost():
    # Of the seven cells around 3, and of those around 7, only one was visited.
    assert edges_of(exposure_cost=7)[7, 3][0] == pytest.approx(4 * (1 + 6))


def test_more_clusters_than_distinct_states_leaves_no_empty_node():
    assert edges_of(nodes=6) == edges_of(nodes=4)


def test_more_nodes_than_states_is_refused():
    with pytest.raises(InputError, match="more than the 6 states"):
        edges_of(nodes=7)


def test_exposure_is_none_inside_half_at_an_edge_and_more_in_a_corner():
    points = torch.tensor([[3.0, 3], [3, 0.1], [0.1, 0.1]])
    shares = exposure(points, 6 * torch.rand(20_000, 2), radius=1.0)
    assert (29 * shares).tolist() == pytest.approx([0, 11, 18], abs=1e-4)  # of a disc's 29 cells


def test_goals_of_many_values_have_no_exposure():
    graph = build(torch.rand(200, 24), nodes=10, exposure_cost=6)
    assert "exposure" not in graph
    torch.testing.assert_close(graph.edge_weight, Euclidean().lengths(graph, graph.edge_index))


def episodes(*paths):
    """Positions and episode numbers."""
    lengths = torch.tensor([len(path) for path in paths])
    return torch.cat(paths), torch.arange(len(paths)).repeat_interleave(lengths)


def ring(places):
    angle = torch.as_tensor(places) * math.tau / 24
    return 4 * torch.stack([angle.cos(), angle.sin()], dim=1)


def route(graph, start, goal):
    node, goal = nearest(torch.stack([start, goal]), graph.pos).tolist()
    hops, nodes = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)[1], [node]
    while (node := int(hops[goal, node])) != nodes[-1]:
        nodes.append(node)
    return graph.pos[nodes]


@pytest.mark.parametrize("directed", [False, True])
def test_routes_go_round_a_door_that_was_walked_one_way(directed):
    """A ring of 24 places is walked both ways, but from 23 to 0 only in that direction."""
    places = torch.arange(24)
    data = episodes(*[ring(torch.arange(25))] * 26, ring(places.flip(0)))
    graph = build(data[0].round(decimals=3), data[1], nodes=24, span=2, directed=directed)
    before, after = ring([23, 0])
    assert len(route(graph, before, after)) == 2
    assert route(graph, after, before)[:, 0].min() < -3.5
    assert count_routes(graph) == {"routes": 24 * 23, "unconfirmed_routes": 0}
    assert torch.equal(graph.imagined, graph.edge_count == 0)
    assert int(graph.imagined.sum()) == (0 if directed else 2)  # from 0 to 23, and to 22


def test_data_that_is_all_one_way_plans_both_ways_and_as_straight():
    line = torch.arange(10.0)[:, None]
    graph = build(line, nodes=10, span=3)
    cost = shortest_paths(graph.edge_index, graph.edge_weight, 10)[0]
    torch.testing.assert_close(cost, (graph.pos - graph.pos.T).abs())
    assert count_routes(graph) == {"routes": 90, "unconfirmed_routes": 45}
    assert count_routes(build(line, nodes=10, span=3, directed=True))["routes"] == 45


def test_a_reverse_with_an_observed_route_that_is_nearly_as_short_is_left_out():
    triangle = torch.tensor([[0.0, 0], [1, 0], [0, 1], [0, 0]])
    assert build(triangle, nodes=3).num_edges == 3


def test_a_teleport_is_no_edge():
    there = torch.arange(30.0)[:, None]
    graph = build(torch.cat([there, there.flip(0), there, there[:5]]), nodes=30, span=3)
    assert Euclidean().lengths(graph, graph.edge_index).max() == 3
    assert not graph.imagined.any()


@pytest.mark.parametrize(("unit", "origin"), [(2**-12, 0), (2**7, 0), (1, 2**12)])
@pytest.mark.parametrize("seed", range(2))
def test_the_graph_is_the_same_in_any_unit_and_origin(wandering, seed, unit, origin):
    """Positions lie on a lattice, so that they are exact in single precision wherever they are."""
    data = wandering[seed * 8000 :][:8000]
    position = (data["achieved_goal"] * 64).round() / 64

    def graph_in(unit, origin):
        torch.manual_seed(seed)
        settings = {"nodes": 60, "span": 8, "clearance": 1.25 * unit, "exposure_cost": 6}
        return build(position * unit + origin, data["episode"], encoded=position, **settings)

    original, changed = graph_in(1, 0), graph_in(unit, origin)
    assert torch.equal(original.edge_index, changed.edge_index)
    assert torch.equal(original.imagined, changed.imagined)
    torch.testing.assert_close(original.edge_weight, changed.edge_weight / unit, rtol=0.02, atol=0)
