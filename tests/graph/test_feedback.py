import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

from mirage_tl.graph.feedback import revised
from mirage_tl.graph.metric import Euclidean


def triangle():
    """The edge 0-1 is observed. 1-2 is imagined, in both directions, at three times its length."""
    return Data(
        pos=torch.tensor([[0.0, 0], [1, 0], [1, 2]]),
        x=torch.zeros(3, 1),
        edge_index=torch.tensor([[0, 1, 2], [1, 2, 1]]),
        edge_weight=torch.tensor([1.0, 6, 6]),
        imagined=torch.tensor([False, True, True]),
    )


def after(*rounds):
    graph = triangle()
    for attempts, successes in rounds:
        graph = revised(graph, torch.tensor(attempts), torch.tensor(successes), Euclidean())
    return graph


def test_a_walked_edge_is_confirmed_and_a_failing_one_costs_more():
    graph = after(([10, 3, 2], [10, 3, 0]))
    assert graph.confirmed.tolist() == [False, True, False]
    assert graph.edge_weight.tolist() == [1, 2, 6 * (2 + 2) / 2]


@pytest.mark.parametrize(("failures", "edges"), [(4, 3), (5, 1)])
def test_five_failures_remove_an_edge_and_its_reverse(failures, edges):
    """Half the observed rate is 1/2, and 2⁻⁵ is the first power below 5%."""
    graph = after(([10, failures, 0], [10, 0, 0]))
    assert graph.num_edges == edges
    assert graph.failed.tolist() == [[[1, 0], [1, 2]]] * (edges == 1)


def test_a_policy_that_cannot_walk_disproves_nothing():
    assert after(([500, 500, 500], [0, 0, 0])).num_edges == 3


@given(st.lists(st.lists(st.integers(0, 2), min_size=3, max_size=3), min_size=4, max_size=4))
def test_two_rounds_teach_what_their_sum_does(counts):
    won, lost, won_later, lost_later = torch.tensor(counts)
    rounds = [(won + lost, won), (won_later + lost_later, won_later)]
    apart = after(*[[each.tolist() for each in pair] for pair in rounds])
    together = after([(a + b).tolist() for a, b in zip(*rounds, strict=True)])
    torch.testing.assert_close(apart.to_dict(), together.to_dict())
