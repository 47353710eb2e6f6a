from types import SimpleNamespace

import pytest
import torch
from lightning import Trainer

from mirage_tl.envs.specs import Specs
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.metric import Euclidean
from mirage_tl.maze.bridges import Bridger
from mirage_tl.maze.clearance import ClearanceGraphBuilder
from mirage_tl.maze.damage import Damage
from mirage_tl.maze.graph_score import score_graph
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.multistep import MultiStepModel, stride_steps

U = Maze.of("umaze")
POSITIONS = SimpleNamespace(
    encode_rows=lambda rows, as_goals=False: (
        rows["achieved_goal"] - rows["achieved_goal"][0]
    ).float(),
    encode_goal=torch.Tensor.float,
)


def untrained():
    model = MultiStepModel(length=0.6)
    model.build()
    return model


def test_a_stride_takes_the_steps_that_cover_its_length():
    position = torch.arange(100.0)[:, None] * torch.tensor([0.06, 0.08])
    assert stride_steps(position, torch.zeros(100), 0.55) == 6
    assert stride_steps(position, torch.arange(100) // 4, 0.55) == 4  # no episode is longer


def test_a_course_mirrors_with_its_surroundings():
    models, mirror = untrained(), torch.tensor([1.0, -1])
    nodes, pairs = torch.rand(30, 2) * 4, torch.tensor([[0, 1], [2, 3]])
    course = models.propose(nodes, pairs, 7)
    torch.testing.assert_close(course[:, [0, -1]], nodes[pairs.T])
    torch.testing.assert_close(models.propose(nodes * mirror, pairs, 7), course * mirror)


def test_a_course_never_strays_more_than_half_a_stride():
    models, nodes = untrained(), torch.rand(30, 2) * 4
    nodes[0, 1] = nodes[1, 1] = 0
    models.inverse[-1].weight.data *= 1e4
    strays = models.propose(nodes, torch.tensor([[0], [1]]), 9)[..., 1].abs().max()
    assert strays == pytest.approx(0.3, abs=0.01)


def trained(trajectories):
    builder = ClearanceGraphBuilder(nodes=150)
    builder.resolve(builder.defaults(Specs.of(trajectories)))
    graph = builder.build(trajectories, POSITIONS, Euclidean())
    model = MultiStepModel(steps=300).initialise(trajectories=trajectories, graph=graph)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, **quiet)
    trainer.fit(model, model.datamodule(trajectories, graph))
    return graph, model


def test_they_tell_a_wide_gap_from_a_wall_where_nearness_cannot(wandering):
    graph, models = trained(Damage(kind="bands", width=6)(wandering, U, 0))

    def score(method):
        bridged = Bridger(method=method, max_length=10).build(models, POSITIONS, Euclidean())(graph)
        return score_graph(bridged, graph, U, lambda points: nearest(points, bridged.pos))

    checked = score("checked")
    assert (checked["precision"], checked["recall"], checked["connected"]) == (1, 1, 1)
    assert score("nearest")["strict_precision"] < 0.8


def test_a_heading_that_no_data_took_leads_nowhere(wandering):
    """Two lanes of traffic that never meets a wall. Momentum alone would cross between them.

    They lie as far from the origin as UTM's coordinates do.
    """
    origin = torch.tensor([5e5, 5e6], dtype=torch.float64)
    lane = torch.randint(2, (210, 1)) * 8 - 5 + 2 * torch.rand(210, 1)
    along = torch.linspace(-10, 10, 200).expand(210, -1)
    position = torch.stack([along, lane + 0.05 * (along + lane).sin()], dim=-1).flatten(0, 1)
    graph, models = trained(wandering.clone().set("achieved_goal", position + origin))
    courses = torch.tensor([[[0.0, 3.1], [0, -3.1]], [[-2, 4], [2, 4]]])
    across, onward = models.uncertainty(courses + origin).tolist()
    assert across > Bridger().max_doubt
    assert onward == pytest.approx(0, abs=0.1)
    bridged = Bridger(max_length=10, max_doubt=9).build(models, POSITIONS, Euclidean())(graph)
    assert (bridged.pos[bridged.bridge > 0, 1] - origin[1]).abs().min() < 0.6
