import json
from pathlib import Path

import pytest
import torch
import yaml

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.evaluation.graph_score import crosses_wall
from mirage_tl.graph.build import with_imagined
from mirage_tl.graph.kmeans import nearest
from mirage_tl.practice import practise
from mirage_tl.runs import Run


def test_the_shipped_ant_unlearns_an_edge_through_the_wall():
    run = Run.open("umaze")
    run.config.feedback.when, run.config.feedback.rounds = "always", 1
    graph = run.graph()
    ends = nearest(torch.tensor([[-4.0, 3], [-4, -3]]), graph.pos)
    planted = with_imagined(graph, torch.stack([ends, ends.flip(0)]), torch.full((2,), 6.0))
    learned = practise(
        run.with_tensors("imagination", planted.to_dict()), torch.device("cpu"), False
    )
    assert torch.equal(learned.edge_index, graph.edge_index)
    assert crosses_wall(learned.failed, run.config.env).tolist() == [True]
    assert learned.successes.sum() > 0.95 * learned.attempts.sum() > 500


def test_a_cut_run_stores_no_cut_data_and_saves_what_practice_taught(tiny_command, tiny_run):
    cut = ["damage.kind=bands", "damage.bands=1", "bridging.planted=[[-4,3,-4,-3]]"]
    command = [*tiny_command, *cut, "--data", str(tiny_run), "--out", "cut"]
    assert main(command) == main(command) == 0
    kept, whole = (Run.open(each).load("trajectories").tensors for each in ("cut", tiny_run))
    assert len(whole["episode"]) / 2 < len(kept["episode"]) < len(whole["episode"])
    assert "attempts" in mirage_tl.load_graph("cut")
    assert "attempts" not in Run.open("cut").load("imagination").tensors
    scores = json.loads(Path("cut/metrics.json").read_text())["graph"]
    assert 0 <= scores["precision"] < 1
    before = Path("cut/feedback.pt").read_bytes()
    assert main(["eval", "cut", "--episodes", "2"]) == 0
    assert Path("cut/feedback.pt").read_bytes() == before


@pytest.mark.parametrize("out", [[], ["--out", "old"]], ids=["default folder", "named folder"])
def test_a_run_from_before_bridging_resumes_with_the_papers_method(tiny_command, out):
    assert main([*tiny_command, "bridging.method=paper", *out]) == 0
    (stored,) = Path().rglob("config.yaml")
    config = yaml.safe_load(stored.read_text())
    new = ("damage", "strides", "bridging", "feedback")
    stored.write_text(yaml.safe_dump({k: v for k, v in config.items() if k not in new}))
    for name in ("policy.pt", "metrics.json"):
        stored.with_name(name).unlink()
    assert main([*tiny_command, *out]) == 0
    assert list(Path().rglob("policy.pt")) == [stored.with_name("policy.pt")]
    assert not stored.with_name("strides.pt").exists()
    assert not (stored.parent / "earlier").exists()
