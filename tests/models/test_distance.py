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


def test_it_goes_round_the_wall_and_keeps_the_unit_of_short_moves(wandering):
    model = GoalDistance().initialise(trajectories=wandering)
    trainer = Trainer(max_epochs=1, limit_val_batches=0, barebones=True, accelerator="cpu")
    trainer.fit(model, model.datamodule(wandering))
    metric = LearnedDistance(model)

    def between(*goals):
        return metric.distance(*metric.point(torch.tensor(goals), None))

    assert between([-4.0, 4], [-4, -4]) > 12  # 8 m through the wall, and about 18 round it
    assert 0.7 < between([-1.0, 4], [0, 4]) < 1.3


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
