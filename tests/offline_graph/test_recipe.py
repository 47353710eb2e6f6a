import json
from pathlib import Path

import numpy as np
import pytest
import torch

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.envs.benchmark import BenchmarkTask
from mirage_tl.runs.run import Run

pytest.importorskip("ogbench")

SMALL = [
    *("encoder.steps=400", "graph.nodes=300", "policy.steps=300", "policy.cloning_steps=200"),
    *("policy.hidden=[64,64]", "policy.mixed_precision=false", "trainer.enable_progress_bar=false"),
]
TINY = [*SMALL, "encoder.steps=4", "policy.steps=4", "graph.nodes=20"]
MEDIUM = ["env.id=pointmaze-medium-v0", "collect.dataset=pointmaze-medium-stitch"]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    settings = [*MEDIUM, *SMALL, "collect.transitions=60000", "evaluation.episodes=10"]
    folder = tmp_path_factory.mktemp("medium")
    assert main(["run", "pointmaze-giant-stitch", *settings, "--out", str(folder)]) == 0
    return folder


def test_short_episodes_are_stitched_into_routes_across_the_maze(learned):
    metrics = json.loads((learned / "metrics.json").read_text())
    assert metrics["success"] >= 0.8
    assert len(metrics["success_by_task"]) == 5
    assert metrics["data"] == "regenerated, 6% of the published size"
    assert metrics["unconfirmed_routes"] < metrics["routes"]
    assert "fallen" not in metrics
    page = (learned / "report.html").read_text()
    assert "along its latents" in page
    assert "true positions" in page


def test_the_shipped_agent_crosses_the_giant_maze(capsys):
    assert main(["eval", "antmaze-giant-stitch", "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["success_by_task"] == [1, 1]


def test_a_step_has_about_unit_length(learned):
    encoder, data = Run.open(learned).get("encoder"), mirage_tl.load_dataset(learned)
    assert "achieved_goal" not in data
    steps = encoder.encode(data["observation"]).diff(dim=0).norm(dim=-1)
    assert 0.6 < steps[data["episode"].diff() == 0].median() < 1.5


def test_the_score_does_not_depend_on_the_number_of_processes(learned, monkeypatch):
    task, played = BenchmarkTask(id="pointmaze-medium-v0", episode_steps=20), []
    monkeypatch.setattr("mirage_tl.envs.benchmark._ENVS_AT_ONCE", 2)
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        played.append(task.play(mirage_tl.load(learned), 5, seed=3))
    assert played[0]["task"].tolist() == [1, 2, 3, 4, 5]
    assert (played[0] == played[1]).all()


@pytest.fixture
def arrays(learned):
    data = mirage_tl.load_dataset(learned)[:4020]
    ends = np.arange(4020) % 201 == 200
    return {"observations": data["observation"], "actions": data["action"], "terminals": ends}


def test_data_with_no_environment_gives_an_agent_and_no_score(arrays, capsys):
    np.savez("own.npz", **arrays)
    assert main(["run", "offline-graph", *TINY, "--data", "own.npz", "--out", "run"]) == 0
    assert "Not scored" in capsys.readouterr().out
    assert mirage_tl.load("run").act(np.zeros(2), np.ones(2)).shape == (2,)
    assert main(["report", "run"]) == 0
    assert "not scored" in Path("lightning_logs/report.html").read_text()
    assert main(["eval", "run"]) == 2
    assert "give --env" in capsys.readouterr().err
    assert main(["eval", "run", "--env", "pointmaze-medium-v0", "--episodes", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 1


def test_an_environment_of_goal_dictionaries_scores_an_agent_that_saw_them_side_by_side():
    env = mirage_tl.make_env("umaze", 40, robot="point", seed=0, device="cpu")
    rollout = env.rollout(50)
    seen = {key: rollout[key].flatten(0, 1) for key in ("observation", "achieved_goal")}
    data = {"observations": seen, "actions": rollout["action"].flatten(0, 1)}
    task = BenchmarkTask(id="gymnasium_robotics:PointMaze_UMaze-v3", episode_steps=5)
    settings = [*TINY, "evaluation.episodes=2"]
    data["terminals"] = np.arange(2000) % 50 == 49
    folder = mirage_tl.run("offline-graph", *settings, data=data, env=task)
    assert Run.open(folder).metrics()["episodes"] == 2

    # The ball's position stands twice in its flat state, so a whole goal must have it in both.
    agent, goal = mirage_tl.load(folder), np.array([0.3, -1.1])
    values = {key: rows[0].numpy() for key, rows in seen.items()} | {"desired_goal": goal}
    whole = agent._read(values, None)[0]["desired_goal"]
    np.testing.assert_allclose(whole[[0, 1, 4, 5]], [*goal, *goal], atol=1e-5)


def test_data_with_no_actions_gives_a_graph_but_no_policy(arrays, capsys):
    del arrays["actions"]
    np.savez("own.npz", **arrays)
    assert main(["run", "offline-graph", *TINY, "--data", "own.npz", "--out", "run"]) == 2
    assert "no actions" in capsys.readouterr().err
    assert main(["graph", "offline-graph", *TINY, "--data", "own.npz", "--out", "graph"]) == 0
    assert mirage_tl.load_graph("graph").num_edges > 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("collect.dataset=humanoidmaze-giant-stitch", "not a dataset that can be collected"),
        ("env.id=antmaze-giant-v0", "is collected in pointmaze-giant-v0"),
        ("env.id=no-such-v0", "no-such"),
        ("collect.transitions=10", "at least 400"),
    ],
)
def test_a_dataset_that_cannot_be_made_is_refused(setting, message, capsys):
    assert main(["run", "pointmaze-giant-stitch", setting]) == 2
    assert message in capsys.readouterr().err
