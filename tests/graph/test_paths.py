import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import csgraph_from_dense, dijkstra

from mirage_tl.errors import InputError
from mirage_tl.graph import paths
from mirage_tl.graph.paths import look_ahead, shortest_paths


def bellman_ford(edge_index, weight, nodes):
    return paths.bellman_ford(edge_index, weight, nodes, torch.arange(nodes, device=weight.device))


@pytest.mark.parametrize("search", [shortest_paths, bellman_ford])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 30), st.floats(0, 0.3), st.booleans(), st.integers(0, 10**6))
def test_costs_and_hops_agree_with_dijkstra(search, device, nodes, density, ties, seed):
    random = np.random.default_rng(seed)
    shape = (nodes, nodes)
    weights = random.integers(0, 3, shape).astype(float) if ties else random.uniform(0, 5, shape)
    weights[random.random(shape) >= density] = np.inf
    edges = np.argwhere(np.isfinite(weights)).T
    tensors = (torch.tensor(each, device=device) for each in (edges, weights[*edges]))
    cost, next_hop = (each.cpu().numpy() for each in search(*tensors, nodes))

    expected = dijkstra(csgraph_from_dense(weights, null_value=np.inf))
    np.testing.assert_allclose(cost.T, expected, rtol=1e-6)
    for goal, start in np.ndindex(shape):
        node, walked = start, 0
        for _ in range(nodes):
            if (onward := next_hop[goal, node]) != node:
                node, walked = onward, walked + weights[node, onward]
        if np.isfinite(expected[start, goal]):
            assert (node, walked) == (goal, pytest.approx(expected[start, goal]))
        else:
            assert node == start


@pytest.mark.parametrize("search", [shortest_paths, paths.bellman_ford])
def test_chosen_goals_with_parallel_edges(search, monkeypatch):
    monkeypatch.setattr(paths, "_BLOCK", 1)
    monkeypatch.setattr(paths, "_SCIPY_BLOCK", 1)
    edges, weights = torch.tensor([[0, 0, 1, 0], [1, 1, 2, 2]]), torch.tensor([5.0, 1, 1, 3])
    cost, next_hop = search(edges, weights, 3, goals=torch.tensor([2, 0]))
    assert cost.tolist() == [[2, 1, 0], [0, torch.inf, torch.inf]]
    assert next_hop.tolist() == [[1, 2, 2], [0, 1, 2]]


@pytest.mark.parametrize("weight", [-1.0, torch.nan])
def test_impossible_weights_are_refused(weight):
    with pytest.raises(ValueError, match="not negative"):
        shortest_paths(torch.tensor([[0], [1]]), torch.tensor([weight]), 2)


def test_a_table_that_would_not_fit_is_refused_and_chosen_goals_need_none(device):
    node = torch.arange(50_000, device=device)
    star = torch.stack([node, node * 0]), torch.ones(50_000, device=device), 50_000
    with pytest.raises(InputError, match="fewer `goals`"):
        shortest_paths(*star)
    assert shortest_paths(*star, goals=node[:1])[0].sum() == 49_999


def test_look_ahead_measures_along_the_path():
    positions = torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1], [0, 1.5]])  # a hook
    towards_the_last = torch.tensor([[1, 2, 3, 4, 4]])
    aims = look_ahead(
        towards_the_last, lambda a, b: (positions[a] - positions[b]).norm(dim=-1), 1.8
    )
    assert aims.tolist() == [[2, 3, 4, 4, 4]]
