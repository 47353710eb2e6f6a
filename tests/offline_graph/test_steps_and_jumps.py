import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch_geometric.data import Data

from mirage_tl.graph.paths import shortest_paths
from mirage_tl.graph.temporal import split_at_jumps, with_jumps
from mirage_tl.models.slow_features import SlowFeatures


def walks(columns):
    return TensorDict(observation=columns, episode=torch.arange(4000) // 200, batch_size=[4000])


@pytest.fixture(scope="module")
def signals():
    """Three sources, from slow to fast."""
    time = torch.arange(4000.0).double()[:, None]
    return (torch.sin(time * torch.tensor([0.005, 0.03, 0.2])) + 1) ** 2


def fitted(columns):
    torch.manual_seed(0)
    features = SlowFeatures(columns.shape[1])
    features.fit(walks(columns))
    return features(columns)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_slow_features_are_the_same_however_the_columns_are_mixed(signals, seed):
    draw = torch.Generator().manual_seed(seed)
    rotation = torch.linalg.qr(torch.randn(3, 3, generator=draw).double())[0]
    scales = 10 ** (6 * torch.rand(3, generator=draw).double() - 3)
    mixed = signals @ rotation * scales + 100
    torch.testing.assert_close(fitted(mixed), fitted(signals), atol=1e-3, rtol=0)


def test_the_slowest_source_comes_first_and_idle_columns_become_zeros(signals):
    found = fitted(torch.cat([signals.flip(1), signals[:, :1], torch.ones(4000, 1)], dim=1))
    assert torch.corrcoef(torch.stack([found[:, 0], signals[:, 0]]))[0, 1] > 0.999
    assert not found[:, 3:].any()


def test_a_jump_splits_an_episode_and_a_reset_is_no_jump():
    points = torch.arange(40.0)[:, None]
    points[10:] += 50
    points[30:] -= 500
    pieces, rows = split_at_jumps(points, torch.arange(40) // 30)
    assert rows.tolist() == [9]
    assert pieces.bincount().tolist() == [10, 20, 10]


def corridor():
    """Nodes 0, 1 and 2 lie in a row, a step apart. Node 3 is an island."""
    edges = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    return Data(
        x=torch.zeros(4, 1),
        edge_index=edges,
        edge_weight=torch.ones(4),
        imagined=torch.zeros(4, dtype=torch.bool),
    )


def jumps_from_2(*targets):
    return torch.tensor([[2] * len(targets), targets])


def test_a_route_through_a_teleport_costs_its_expected_steps():
    graph = with_jumps(corridor(), jumps_from_2(*[0, 3] * 20), torch.zeros(4).long(), 10)
    assert graph.outcomes.tolist() == [[2, 2], [0, 3]]
    assert graph.probability.tolist() == [0.5, 0.5]
    assert not graph.imagined.any()
    # V = 2 steps + 1 jump + V / 2, since half of the jumps lead back to the start.
    assert shortest_paths(graph.edge_index, graph.edge_weight, 4)[0][3, 0] == pytest.approx(6)


def test_a_few_jumps_are_a_risk_but_no_way_to_travel():
    graph = with_jumps(corridor(), jumps_from_2(3, 3), torch.tensor([0, 0, 6, 0]), 10)
    assert not graph.jump.any()
    # A quarter of the departures from 2 strand the robot, at 10 diameters of 2 steps.
    assert graph.edge_weight.tolist() == [1, 1, 1, 1 + 20 / 4]
