import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csgraph
from scipy.special import softmax

from mirage_tl.graph.landmarks import (
    FAR,
    costs_to_goal,
    cut_off,
    edge_costs,
    landmark_graph,
    soft_floyd,
    sparsify,
)


def test_sparsify_takes_the_farthest_point_each_time():
    points = torch.tensor([[0.0], [1], [10], [4], [8.5]])
    assert sparsify(points, 4).tolist() == [0, 2, 3, 4]


def test_the_cut_off_spares_each_nodes_cheapest_way_in():
    steps = torch.tensor([[9.0, 3, 50], [-2, 9, 30], [25, 40, 9]])
    expected = [[0, 3, FAR + 50], [0, 0, 30], [FAR + 25, FAR + 40, 0]]
    assert edge_costs(steps, 20).tolist() == expected
    assert edge_costs(steps, None).tolist() == [[0, 3, 50], [0, 0, 30], [25, 40, 0]]
    graph = landmark_graph(torch.zeros(3, 1), torch.zeros(3, 2), steps, 20)
    assert graph.edge_index.T.tolist() == [[0, 1], [1, 0], [1, 2]]
    assert graph.edge_weight.tolist() == [3, 0, 30]


def whole_search(steps, limit, temperature):
    """With the goal as the last node, entry by entry, in double precision."""
    costs = np.maximum(steps, 0)
    costs[-1] = FAR
    nodes = range(len(costs))
    for j in nodes:
        cheapest = min(costs[i, j] for i in nodes if i != j)
        costs[:-1, j] += FAR * (costs[:-1, j] > max(limit, cheapest))
    np.fill_diagonal(costs, 0)
    for _ in range(20):
        routes = [[costs[i] + costs[:, j] for j in nodes] for i in nodes]
        costs = np.array([[softmax(-u / temperature) @ u for u in row] for row in routes])
    return costs[:-1, -1]


def search(steps, limit, temperature):
    steps = torch.tensor(steps).float()
    tables = soft_floyd(edge_costs(steps[:-1, :-1], limit), temperature)
    return costs_to_goal(tables, cut_off(steps[None, :-1, -1], limit), temperature)[0].numpy()


@given(st.integers(0, 10**6), st.integers(3, 7))
def test_one_table_serves_as_a_search_with_the_goal_would(seed, nodes):
    steps = np.random.default_rng(seed).uniform(2, 30, (nodes, nodes))
    expected, found = whole_search(steps, 20, 1.1), search(steps, 20, 1.1)
    joined = expected < FAR / 2
    assert ((found < FAR / 2) == joined).all()
    assert found[joined] == pytest.approx(expected[joined], rel=1e-3)


@given(st.integers(0, 10**6))
def test_a_cold_search_gives_shortest_paths(seed):
    steps = np.random.default_rng(seed).uniform(1, 30, (9, 9))
    expected = csgraph.dijkstra(steps)[:-1, -1]
    assert search(steps, None, 1e-4) == pytest.approx(expected, abs=1e-2)
