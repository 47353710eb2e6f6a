import json
from pathlib import Path

import torch

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.graph.edits import with_imagined
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.unconfirmed import count_routes, with_tolls
from mirage_tl.maze.graph_score import crosses_wall
from mirage_tl.parts.base import call
from mirage_tl.runs.run import Run


def test_the_shipped_ant_tries_unconfirmed_edges_and_keeps_only_the_true_ones():
    """Two edges pass through the wall. Those along the upper corridor can be walked."""
    run = Run.open("umaze")
    run.config["feedback"].update(when="always", rounds=1)
    graph = run.graph()
    ends = nearest(torch.tensor([[[-4.0, 3], [-4, -3]], [[-1, 4], [1.5, 4]]]), graph.pos).T
    planted = with_imagined(graph, torch.cat([ends, ends.flip(0)], 1), torch.tensor([6.0, 1] * 2))
    planted, inputs = with_tolls(planted), run.inputs("feedback")
    assert count_routes(planted)["unconfirmed_routes"] == 0
    inputs["planner_for"] = lambda graph: run.get("planner_for")(graph or planted)
    learned = call(run.part("feedback").build, inputs)
    assert crosses_wall(learned.failed, run.get("task_layout")).tolist() == [True]
    assert torch.equal(learned.edge_index[:, :-2], graph.edge_index)
    assert learned.confirmed[-2:].all()
    assert learned.successes.sum() > 0.9 * learned.attempts.sum() > 500
    assert count_routes(learned)["unconfirmed_routes"] == 0


def test_a_cut_run_stores_no_cut_data_and_saves_what_feedback_taught(tiny_command, tiny_run):
    cut = ["damage.kind=bands", "damage.bands=1", "bridging.planted=[[-4,3,-4,-3]]"]
    command = [*tiny_command, *cut, "--data", str(tiny_run), "--out", "cut"]
    assert main(command) == main(command) == 0
    kept, whole = (Run.open(each).artifact("trajectories").tensors for each in ("cut", tiny_run))
    assert len(whole["episode"]) / 2 < len(kept["episode"]) < len(whole["episode"])
    assert "attempts" in mirage_tl.load_graph("cut")
    assert "attempts" not in Run.open("cut").artifact("imagination").tensors
    scores = json.loads(Path("cut/metrics.json").read_text())["graph"]
    assert 0 <= scores["precision"] < 1
    before = Path("cut/feedback.pt").read_bytes()
    assert main(["eval", "cut", "--episodes", "2"]) == 0
    assert Path("cut/feedback.pt").read_bytes() == before
