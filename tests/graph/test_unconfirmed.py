from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

from mirage_tl.graph.edits import route_costs
from mirage_tl.graph.paths import bellman_ford, dijkstra
from mirage_tl.graph.unconfirmed import count_routes, describe_routes, with_tolls, without_tolls


def graph_of(observed, imagined, nodes):
    """From the (start, end, weight) of each edge."""
    rows = torch.tensor([*observed, *imagined])
    graph = Data(x=torch.zeros(nodes, 1), edge_index=rows[:, :2].T.long())
    return graph.update(
        {"edge_weight": rows[:, 2].float(), "imagined": torch.arange(len(rows)) >= len(observed)}
    )


def random_graph(seed, nodes, unit, ties):
    """Sparse and directed, with imagined edges that are mostly the cheaper."""
    torch.manual_seed(seed)
    edges = (torch.rand(nodes, nodes) < 3 / nodes).fill_diagonal_(False).nonzero().T
    draws = torch.rand(3, edges.shape[1])
    imagined = draws[0] < 0.5
    weight = torch.ones_like(draws[1]) if ties else 10 ** (2 * draws[1] - 1.0 * imagined)
    graph = Data(x=torch.zeros(nodes, 1), edge_index=edges, edge_weight=unit * weight)
    return graph.update({"imagined": imagined, "confirmed": imagined & (draws[2] < 0.2)})


@pytest.mark.parametrize("search", [dijkstra, bellman_ford])
@given(st.integers(0, 10**6), st.integers(2, 25), st.sampled_from([1e-5, 1, 1e5]), st.booleans())
def test_no_route_uses_an_unconfirmed_edge_where_trusted_ones_give_a_route(
    search, seed, nodes, unit, ties
):
    before = random_graph(seed, nodes, unit, ties)
    graph, is_trusted = with_tolls(before), ~before.imagined | before.confirmed
    cost, next_hop = search(graph.edge_index, graph.edge_weight, nodes, torch.arange(nodes))
    trusted_cost = route_costs(before, before.edge_weight, is_trusted)
    has_route = route_costs(before, before.edge_weight, torch.ones_like(is_trusted)).isfinite()
    assert torch.equal(cost.T.isfinite(), has_route)
    served = trusted_cost.isfinite()
    torch.testing.assert_close(cost.T[served], trusted_cost[served], rtol=1e-5, atol=0)

    doubtful, hops = graph.edge_index.T[~is_trusted].tolist(), next_hop.tolist()
    for start, goal in served.nonzero().tolist():
        route = [start]
        while (node := hops[goal][route[-1]]) != route[-1]:
            route.append(node)
        assert not any(list(hop) in doubtful for hop in pairwise(route))
    assert count_routes(graph) == {
        "routes": has_route.sum() - nodes,
        "unconfirmed_routes": (has_route & ~served).sum(),
    }
    torch.testing.assert_close(
        without_tolls(graph).edge_weight, before.edge_weight, rtol=0.01, atol=0
    )


def test_a_shortcut_pays_twice_its_saving_and_an_only_way_pays_nothing():
    graph = with_tolls(graph_of([(0, 1, 5), (1, 2, 5)], [(0, 2, 1), (2, 3, 1)], nodes=4))
    assert graph.toll.tolist() == pytest.approx([0, 0, 18, 0], abs=0.01)


def test_routes_are_counted_as_the_weights_lie():
    graph = graph_of([(0, 1, 5), (1, 2, 5)], [(0, 2, 1)], nodes=3)
    assert describe_routes(count_routes(graph)).startswith("1 of the graph's 3 routes (33.3%)")
    assert count_routes(with_tolls(graph))["unconfirmed_routes"] == 0


def test_a_gamble_does_not_keep_routes_off_an_unconfirmed_way():
    graph = graph_of([(1, 0, 1), (0, 1, 50), (1, 2, 1)], [(0, 2, 3)], nodes=3)
    assert with_tolls(graph).edge_weight[3] > 51
    graph.jump = torch.tensor([False, True, False, False])
    assert with_tolls(graph).edge_weight.tolist() == [1, 50, 1, 3]
