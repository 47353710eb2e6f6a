from pathlib import Path

import pytest
import torch

from mirage_tl.config import BridgingConfig, StridesConfig
from mirage_tl.data.damage import damaged
from mirage_tl.evaluation.graph_score import score_graph
from mirage_tl.graph.bridges import Bridger
from mirage_tl.graph.build import build_graph
from mirage_tl.graph.kmeans import nearest
from mirage_tl.models.strides import StrideModels, stride_steps
from mirage_tl.presets import load_config
from mirage_tl.runs import Run
from mirage_tl.training import train_stage


def test_a_stride_takes_the_steps_that_cover_its_length():
    position = torch.arange(100.0)[:, None] * torch.tensor([0.06, 0.08])
    assert stride_steps(position, torch.zeros(100), 0.55) == 6
    assert stride_steps(position, torch.arange(100) // 4, 0.55) == 4  # no episode is longer


def test_a_course_mirrors_with_its_surroundings():
    models, mirror = StrideModels(StridesConfig(), {}), torch.tensor([1.0, -1])
    nodes, pairs = torch.rand(30, 2) * 4, torch.tensor([[0, 1], [2, 3]])
    course = models.propose(nodes, pairs, 7)
    torch.testing.assert_close(course[:, [0, -1]], nodes[pairs.T])
    torch.testing.assert_close(models.propose(nodes * mirror, pairs, 7), course * mirror)


def test_a_course_never_strays_more_than_half_a_stride():
    models, nodes = StrideModels(StridesConfig(), {}), torch.rand(30, 2) * 4
    nodes[0, 1] = nodes[1, 1] = 0
    models.inverse[-1].weight.data *= 1e4
    strays = models.propose(nodes, torch.tensor([[0], [1]]), 9)[..., 1].abs().max()
    assert strays == pytest.approx(0.3, abs=0.01)


def trained(trajectories, *overrides):
    quiet = ["trainer.enable_progress_bar=false", "strides.steps=300"]
    run = Run(Path(), load_config("umaze", [*quiet, "graph.nodes=150", *overrides]))
    run.describe()
    trajectories = damaged(trajectories, run.config.damage, run.config.env, 0)
    position = trajectories["achieved_goal"]
    graph = build_graph(trajectories, position, position, run.config.graph)
    run.save("trajectories", trajectories.to_dict())
    run.save("graph", graph.to_dict())
    train_stage(run, StrideModels)
    return run.config, graph, StrideModels.from_run(run)


def test_they_tell_a_wide_gap_from_a_wall_where_nearness_cannot(wandering):
    config, graph, models = trained(wandering, "damage.kind=bands", "damage.width=6")

    def score(method):
        bridge = Bridger(models, lambda _: {}, 0.6, BridgingConfig(method=method), config.graph)
        bridged = bridge(graph)
        return score_graph(bridged, graph, config.env, lambda points: nearest(points, bridged.pos))

    checked = score("checked")
    assert (checked["precision"], checked["recall"], checked["connected"]) == (1, 1, 1)
    assert score("nearest")["strict_precision"] < 0.8


def test_a_heading_that_no_data_took_leads_nowhere(wandering):
    """Two lanes of traffic that never meets a wall. Momentum alone would cross between them."""
    lane = torch.randint(2, (210, 1)) * 8 - 5 + 2 * torch.rand(210, 1)
    along = torch.linspace(-10, 10, 200).expand(210, -1)
    position = torch.stack([along, lane + 0.05 * (along + lane).sin()], dim=-1).flatten(0, 1)
    config, _, models = trained(wandering.clone().set("achieved_goal", position))
    courses = torch.tensor([[[0.0, 3.1], [0, -3.1]], [[-2, 4], [2, 4]]])
    across, onward = models.doubt(courses).tolist()
    assert across > config.bridging.max_doubt
    assert onward == pytest.approx(0, abs=0.1)
