from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import mirage_tl
from mirage_tl.errors import InputError
from mirage_tl.transforms import Planner

PARTS = """
from mirage_tl.graph.edits import GraphEdit, keep_edges
from mirage_tl.graph.metric import Euclidean
from mirage_tl.transforms.rules import Rule


class Manhattan(Euclidean):
    def distance(self, start, end):
        return (end - start).abs().sum(-1)


class OnlyShort(GraphEdit):
    limit: float = 1.0

    def __call__(self, graph):
        return keep_edges(graph, graph.edge_weight <= self.limit)


class GoalsNode(Rule):
    def choose(self, where, last):
        return {"node": where.target, "aims_at_goal": where.target < 0}
"""


def test_a_run_plans_with_a_users_metric_edit_and_rule(wandering):
    Path("own_planning.py").write_text(PARTS)
    folder = mirage_tl.run(
        "controls",
        *(
            "encoder.steps=8",
            "graph.nodes=50",
            "graph.exposure_cost=0",
            "metric=own_planning.Manhattan",
        ),
        "planner.mode=own_planning.GoalsNode",
        imagination={"edits": [{"class_path": "own_planning.OnlyShort", "limit": 3}]},
        data=wandering[:4000],
        out="own",
        until="planner",
    )
    with pytest.raises(InputError, match="trust"):
        Planner.from_run(folder)
    planner = Planner.from_run(folder, trust=True)
    graph = planner.graph
    start, end = graph.pos[graph.edge_index[:, ~graph.imagined]]
    torch.testing.assert_close(graph.edge_weight[~graph.imagined], (end - start).abs().sum(-1))
    assert 2.5 < graph.edge_weight[~graph.imagined].max() <= 3

    goal = graph.pos[graph.edge_index[1, :1]]
    state = {"observation": torch.zeros(1, 27), "achieved_goal": goal, "desired_goal": goal + 1e-3}
    subgoal = planner(TensorDict(state, [1]))["subgoal"]
    assert torch.equal(subgoal, graph.pos[planner.locate(goal + 1e-3)])
