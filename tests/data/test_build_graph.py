from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from mirage_tl import build_graph, load_dataset, load_graph
from mirage_tl.cli import main
from mirage_tl.errors import InputError
from mirage_tl.graph.kmeans import cluster_means, nearest
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.models.encoder import Encoder

# Centimetres, kilometres, pixels, 5 km away, UTM, and degrees of latitude and longitude.
FRAMES = [(100, 0), (1e-3, 0), (37.5, 320), (1, 5000), (1, (448e3, 5411e3)), (1e-5, (47.4, 8.5))]


def ring(seed=0, unit=1.0, origin=0.0, episodes=40):
    """A point mass that goes round a ring 3 m across, for 100 steps of 0.01 s in each episode."""
    random, time = np.random.default_rng(seed), np.arange(100)
    start, phase = random.uniform(0, 2 * np.pi, (2, episodes, 1))
    angle = start + time * random.uniform(0.015, 0.025, (episodes, 1))
    radius = 1.5 + 0.3 * np.sin(phase + time / 15)
    position = unit * np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1)
    states = np.concatenate([position + origin, np.gradient(position, 0.01, axis=1)], axis=-1)
    return {
        "observations": states.reshape(-1, 4),
        "actions": random.uniform(-1, 1, (100 * episodes, 2)),
        "terminals": np.tile(time == 99, episodes),
    }


def is_connected(graph):
    return shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)[0].isfinite().all()


def assert_same_graph(graph, original, unit, origin):
    """Up to the few states that rounding moves from one cluster to the next."""
    assert graph.num_nodes == original.num_nodes
    pos = ((graph.pos.double() - torch.tensor(origin, dtype=torch.float64)) / unit).float()
    assert ((pos - original.pos).norm(dim=-1) < 1e-3).float().mean() > 0.9
    edges, expected = (
        dict(zip(map(tuple, each.edge_index.T.tolist()), each.edge_weight.tolist(), strict=True))
        for each in (graph, original)
    )
    same = [e for e in expected if edges.get(e, 0) / unit == pytest.approx(expected[e], rel=0.01)]
    assert len(same) > 0.9 * max(len(edges), len(expected))


@pytest.mark.parametrize(("seed", "frame"), list(enumerate(FRAMES)))
def test_a_graph_is_the_same_in_any_origin_and_unit(seed, frame):
    original = build_graph(ring(seed), Encoder(steps=5), seed=seed)
    assert_same_graph(
        build_graph(ring(seed, *frame), Encoder(steps=5), seed=seed), original, *frame
    )


def test_the_graph_command_bridges_the_same_gap_in_any_origin_and_unit():
    def graph(name, *frame):
        arrays, y = ring(0, *frame), ring()["observations"][:, 1]
        kept = np.abs(y) > 0.15  # two halves
        arrays["terminals"] |= ~np.roll(kept, -1)
        np.savez(name, **{key: rows[kept] for key, rows in arrays.items()})
        steps = [f"{stage}.steps=5" for stage in ("encoder", "forward", "inverse", "strides")]
        assert main(["graph", *steps, "--data", f"{name}.npz", "--out", name]) == 0
        return load_graph(name)

    original, frame = graph("metres"), (100, (448e5, 5411e5))
    assert original.bridge.any()
    assert_same_graph(graph("far", *frame), original, *frame)


def test_clusters_are_found_far_from_the_origin():
    points = 5000 + torch.rand(20_000, 2)
    exact = torch.cdist(points.double(), points[:50].double()).argmin(1)
    assert (nearest(points, points[:50]) == exact).float().mean() > 0.999
    means, _ = cluster_means(points, torch.zeros_like(exact), 1)
    torch.testing.assert_close(means[0], points.double().mean(0).float())


@pytest.mark.parametrize("position", [None, ()])
@pytest.mark.parametrize("has_actions", [True, False])
def test_it_writes_nothing_and_leaves_the_caller_alone(position, has_actions, monkeypatch):
    monkeypatch.setattr("mirage_tl.runs.api.Encoder", lambda: Encoder(steps=20))
    arrays = {key: rows.astype(np.float32) for key, rows in ring().items()}
    arrays = {key: rows for key, rows in arrays.items() if has_actions or key != "actions"}
    before, random_state = deepcopy(arrays), torch.get_rng_state()
    graph = build_graph(arrays, position=position, nodes=30)
    assert (graph.x.shape, graph.observation.shape) == ((30, 32), (30, 4))
    assert (graph.pos is None) == (position == ())
    assert is_connected(graph)
    np.testing.assert_equal(arrays, before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(Path().iterdir())


def test_an_encoder_is_trained_once_and_then_used_as_it_is():
    data, encoder = load_dataset(ring()), Encoder(steps=5)
    graph = build_graph(data, encoder, nodes=30)
    assert encoder.global_step == 5
    weights = deepcopy(encoder.state_dict())
    torch.testing.assert_close(build_graph(data, encoder, nodes=30).to_dict(), graph.to_dict())
    torch.testing.assert_close(encoder.state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"states of the shape \(6,\), and the data has \(4,\)"):
        build_graph(ring(), encoder, position=())


def test_a_function_gets_the_datas_own_observations():
    arrays = ring()
    graph = build_graph(arrays, lambda rows: rows.mul_(2)[:, :2].numpy(), position=[1, 0], nodes=30)
    torch.testing.assert_close(graph.x, 2 * graph.pos.flip(1), atol=0.05, rtol=0)
    np.testing.assert_equal(arrays, ring())
    assert build_graph(arrays, nn.Linear(4, 3), position=(), nodes=30).x.shape == (30, 3)
    with pytest.raises(InputError, match=r"finite \[rows, latent\] values"):
        build_graph(arrays, lambda rows: rows.sum(1))
    with pytest.raises(InputError, match="instance or a function"):
        build_graph(arrays, Encoder)


def test_images_with_a_convolutional_backbone():
    arrays, axis = ring(episodes=20), np.linspace(-2, 2, 12)
    x, y = arrays["observations"][:, :2].T[..., None, None, None]
    images = (255 * np.exp(-((axis - x) ** 2) - (axis[:, None] - y) ** 2)).astype(np.uint8)
    convolution = nn.Conv2d(1, 4, 3, stride=2)
    first = convolution.weight.clone()
    backbone = nn.Sequential(convolution, nn.ReLU(), nn.Flatten())
    encoder = Encoder(backbone=backbone, steps=30, batch_size=64)
    graph = build_graph(arrays | {"observations": images}, encoder, nodes=20, span=1)
    assert not torch.equal(convolution.weight, first)
    assert (graph.observation.shape, graph.observation.dtype) == ((20, 1, 12, 12), torch.uint8)
    assert is_connected(graph)
    brightest = graph.observation.flatten(1).argmax(1)
    places = torch.tensor(axis)[torch.stack([brightest % 12, brightest // 12], dim=1)]
    assert (places[graph.edge_index[0]] - places[graph.edge_index[1]]).norm(dim=-1).max() < 1.5
