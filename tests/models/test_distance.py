import pytest
import torch
from lightning import Trainer

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.graph.metric import LearnedDistance
from mirage_tl.models.distance import GoalDistance
from mirage_tl.runs.config import load_config
from mirage_tl.runs.pipeline import Pipeline
from mirage_tl.runs.run import Run


def test_it_counts_steps_whatever_the_unit_of_each_axis(wandering):
    """The points move 0.1 m a step in any direction, but y is recorded in decimetres."""
    units = torch.tensor([1.0, 10.0])
    data = wandering.copy().set("achieved_goal", wandering["achieved_goal"] * units)
    model = GoalDistance(steps=500).initialise(trajectories=data)
    trainer = Trainer(max_epochs=1, limit_val_batches=0, barebones=True, accelerator="cpu")
    trainer.fit(model, model.datamodule(data))
    metric = LearnedDistance(model.requires_grad_(False))

    def between(*goals):
        return float(metric.distance(*metric.point(torch.tensor(goals) * units, None)))

    metre = between([-1.0, 4], [0, 4])
    assert between([0.0, 3.5], [0, 4.5]) == pytest.approx(metre, rel=0.2)
    assert between([4.0, -1], [4, 1]) == pytest.approx(2 * metre, rel=0.2)
    # The unit is that of goal space, where a metre in a random direction is 6.5 long on average.
    assert metre == pytest.approx(6.5, rel=0.2)


@pytest.mark.parametrize(
    ("overrides", "is_learned"),
    [
        ([], False),
        (["distance.when=explored"], True),
        (["distance.when=explored", "metric=mirage_tl.graph.metric.Euclidean"], False),
        (["distance.when=explored", "damage.kind=bands"], False),
        (["distance.when=always", "damage.kind=bands"], True),
    ],
)
def test_which_runs_learn_their_metric(overrides, is_learned, tmp_path):
    run = Pipeline(tmp_path, load_config("umaze", overrides))
    assert ("distance" in run.closure("policy")) == is_learned


def test_a_run_plans_by_it(tiny_command):
    learning = ["distance.when=explored", "distance.steps=20"]
    assert main([*tiny_command, *learning, "--out", "run"]) == 0
    assert "distance" in Run.open("run").artifact("policy").sources
    metric, graph = mirage_tl.load("run").planner.metric, Run.open("run").get("graph")
    costs = metric.lengths(graph, graph.edge_index) * (
        1 + graph.surcharge[graph.edge_index].mean(0)
    )
    assert isinstance(metric, LearnedDistance)
    torch.testing.assert_close(graph.edge_weight[~graph.imagined], costs[~graph.imagined])
