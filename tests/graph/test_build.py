import pytest
import torch
from scipy.cluster.vq import kmeans2, vq
from tensordict import TensorDict

from mirage_tl.config import GraphConfig
from mirage_tl.errors import InputError
from mirage_tl.graph.build import build_graph, exposure
from mirage_tl.graph.kmeans import kmeans, nearest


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
    data = TensorDict(
        achieved_goal=position,
        action=torch.tensor([1.0, 2, 3, 0, 5, 0])[:, None],
        episode=torch.tensor([0, 0, 0, 0, 1, 1]),
        batch_size=[6],
    ).to(device)
    config = GraphConfig(**{"nodes": 4, "span": 1, "exposure_cost": 0} | settings)
    graph = build_graph(data, data["achieved_goal"], data["achieved_goal"], config)
    assert graph.validate()
    assert not graph.imagined.any()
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


def test_reversed_edges_have_the_weight_but_no_action():
    edges = edges_of()
    assert len(edges) == 6
    assert edges[3, 7] == [4, 0, 0]


def test_an_edge_that_was_walked_too_seldom_is_left_out():
    position = torch.tensor([0.0, 1, 0, 1, 9, 1, 0])[:, None]
    data = TensorDict(
        achieved_goal=position, action=position, episode=torch.zeros(7), batch_size=[7]
    )
    graph = build_graph(data, position, position, GraphConfig(nodes=3, span=1, min_count=2))
    assert sorted(graph.pos[graph.edge_index.T, 0].tolist()) == [[0, 1], [1, 0]]
    assert graph.edge_count.tolist() == [2, 2]


def test_without_latents_goal_space_is_clustered():
    position, latents = torch.tensor([[0.0], [1], [10], [11]]), torch.tensor([[0.0], [8], [2], [8]])
    data = TensorDict(
        achieved_goal=position, action=position, episode=torch.zeros(4), batch_size=[4]
    )
    graph = build_graph(data, latents, latents, GraphConfig(nodes=2, latents="none"))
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
