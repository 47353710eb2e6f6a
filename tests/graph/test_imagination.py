import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

from mirage_tl import load_graph
from mirage_tl.graph.edits import GraphEdit, cut, keep_edges, with_new_edges
from mirage_tl.graph.imagination import forward_route, inverse_route
from mirage_tl.graph.metric import Euclidean
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.graph.unconfirmed import count_routes
from mirage_tl.runs.planning import Imagination
from mirage_tl.runs.run import Run


def line_graph(nodes, edges):
    """Node i lies at i, in latent space and in the world."""
    x = torch.arange(nodes).float()[:, None]
    count = len(edges)
    return Data(
        x=x,
        state_x=x,
        pos=x,
        exposure=torch.zeros(nodes),
        edge_index=torch.tensor(edges, dtype=torch.long).view(-1, 2).T,
        edge_weight=torch.ones(count),
        edge_count=torch.ones(count, dtype=torch.long),
        edge_action=torch.ones(count, 1),
        imagined=torch.zeros(count, dtype=torch.bool),
    )


class Straight:
    def imagine(self, start, target):
        return start[:, None] + torch.linspace(0.25, 1, 4)[:, None] * (target - start)[:, None]


class Drift:
    """The first rollout steps one to the left, and all others one to the right."""

    def imagine(self, latent, samples, steps, generator):
        moves = torch.tensor([-1.0] + [1.0] * (samples - 1))
        return latent[:, None, None] + moves[:, None, None]


def imagined(graph, directed=False, forward=True, inverse=True, **settings):
    graph.directed = torch.tensor(directed)
    models = forward and Drift(), inverse and Straight()
    return Imagination(**settings).build(graph, Euclidean(), *models)


def added(graph):
    return sorted(map(tuple, graph.edge_index.T[graph.imagined].tolist()))


def test_forward_imagination_adds_only_new_edges_with_enough_votes():
    graph = line_graph(4, [(0, 1)])
    result = imagined(graph, directed=True, inverse=False, cost=2.5)
    assert added(result) == [(1, 2), (2, 3)]
    assert result.edge_weight.tolist() == [1, 2.5, 2.5]
    assert result.edge_count.tolist() == [1, 0, 0]
    assert graph.num_edges == 1
    with_few_votes = added(imagined(graph, directed=True, inverse=False, min_votes=1))
    assert with_few_votes == [(1, 2), (2, 1), (2, 3), (3, 2)]  # and not the reverse of (0, 1)


def test_inverse_imagination_bridges_at_the_narrowest_gap():
    graph = line_graph(4, [(0, 1), (1, 0), (2, 3), (3, 2)])
    assert added(imagined(graph, forward=False)) == [(1, 2), (2, 1)]


def test_inverse_imagination_leaves_a_connected_graph_alone():
    assert added(imagined(line_graph(3, [(0, 1), (1, 2), (2, 0)]), forward=False)) == []


@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=12))
def test_inverse_imagination_connects_any_graph(edges):
    graph = imagined(line_graph(10, sorted(edges)), forward=False)
    assert shortest_paths(graph.edge_index, graph.edge_weight, 10)[0].isfinite().all()
    assert not edges & set(added(graph))


@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=12))
def test_a_directed_graph_gains_no_reverse(edges):
    graph = imagined(line_graph(10, sorted(edges)), directed=True, min_votes=1)
    assert not {(end, start) for start, end in edges} & set(added(graph))


class Shortcut(GraphEdit):
    factor: float = 1.0

    def __call__(self, graph):
        return with_new_edges(graph, torch.tensor([[0], [3]]), self.factor, Euclidean())


@pytest.mark.parametrize(("links", "resting"), [(3, 0), (2, 6)], ids=["whole", "with a gap"])
def test_a_users_edit_runs_and_its_edges_are_a_last_resort(links, resting):
    edges = [edge for i in range(links) for edge in ((i, i + 1), (i + 1, i))]
    edits = [Shortcut(factor=0.1)]
    graph = imagined(line_graph(4, edges), forward=False, inverse=False, edits=edits)
    assert added(graph) == [(0, 3), (3, 0)]
    assert count_routes(graph) == {"routes": 12, "unconfirmed_routes": resting}


@pytest.mark.parametrize(
    ("route", "model", "expected"),
    [
        (inverse_route, Straight(), [[2, 4, 6, 8], [6, 5, 4, 3]]),
        (forward_route, Drift(), [[1, 2, 3, 4], [6, 5, 4, 3]]),
    ],
)
def test_routes_lead_towards_the_goal_and_end_there(route, model, expected):
    nodes = route(line_graph(9, []), model, torch.tensor([0, 7]), torch.tensor([8, 3]))
    assert nodes[:, :4].tolist() == expected
    assert nodes[:, -1].tolist() == [8, 3]


@pytest.mark.parametrize("stage", ["forward", "inverse"])
def test_either_trained_model_mends_a_cut_with_short_edges(stage):
    graph = load_graph("umaze")
    above = graph.pos[graph.edge_index, 1] > 0
    model = {stage: Run.open("umaze").get(stage)}
    graph = Imagination().build(keep_edges(graph, above[0] == above[1]), Euclidean(), **model)
    assert shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)[0].isfinite().all()
    start, end = graph.pos[graph.edge_index[:, graph.imagined]]
    assert (start - end).norm(dim=-1).max() < 2  # a wall is 4 m thick


def test_cutting_removes_exactly_the_edges_between_clusters_of_nodes():
    graph = line_graph(6, [(0, 1), (1, 2), (2, 3), (3, 2), (4, 5)])
    graph.x = torch.tensor([0.0, 1, 2, 50, 51, 52])[:, None]
    graph.edge_weight = torch.arange(5.0)
    parted = cut(graph, 2)
    assert parted.edge_index.T.tolist() == [[0, 1], [1, 2], [4, 5]]
    assert parted.edge_weight.tolist() == [0, 1, 4]
    assert len(parted.edge_action) == len(parted.edge_count) == len(parted.imagined) == 3
    assert graph.num_edges == 5
