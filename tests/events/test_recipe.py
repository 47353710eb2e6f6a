import json

import numpy as np
import pytest
import torch
from torchrl.envs import check_env_specs

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.data.play import Player, PlayProtocol
from mirage_tl.envs.benchmark import BenchmarkTask, make_benchmark_env
from mirage_tl.models.policy import with_transforms
from mirage_tl.runs.regenerate import RegeneratePlay

SMALL = [
    *("forward.steps=150", "forward.learning_rate=0.02", "inverse.steps=50", "planner.settle=2"),
    *("policy.steps=1000", "policy.batch_size=128", "policy.learning_rate=0.01"),
    *("policy.hidden=[64,64]", "policy.chunk=2", "policy.run=2", "policy.follow_through=4"),
    *("policy.mixed_precision=false", "trainer.enable_progress_bar=false"),
]


@pytest.fixture(scope="module")
def learned(panels, tmp_path_factory):
    out = tmp_path_factory.mktemp("panel")
    return mirage_tl.run("offline-events", *SMALL, data=panels("toggle").data, out=out)


def test_an_agent_from_data_alone_solves_the_panel(learned, panels):
    agent, panel = mirage_tl.load(learned), panels("toggle").panel
    for start, goal in np.random.default_rng(1).integers(2, size=(3, 2, 6)):
        wanted, seen = panel.reset(goal), panel.reset(start)
        route = agent.plan(seen, wanted)
        assert (
            len(route.imagined)
            == panel.fewest_presses(start, goal)
            == pytest.approx(route.cost, abs=0.1)
        )
        np.testing.assert_array_equal(route.states[[0, -1]], [seen, wanted])
        agent.reset()
        for _ in range(200):
            seen = panel.step(agent.act(seen, wanted))
        assert panel.lights.tolist() == goal.tolist()


def test_environments_in_a_batch_keep_their_own_plans(learned, panels):
    agent, panel = mirage_tl.load(learned), panels("toggle").panel
    seen, goals = (
        np.array([panel.reset(np.eye(6, dtype=int)[n + k]) for n in range(2)]) for k in (0, 3)
    )
    together = [agent.act(seen, goals) for _ in range(3)]
    agent.reset(np.array([False, True]))
    together.append(agent.act(seen, goals))
    alone = [agent.act(seen[0], goals[0]) for _ in range(4)]
    np.testing.assert_allclose(np.array(together)[:, 0], alone, atol=1e-5)
    np.testing.assert_allclose(together[3][1], together[0][1], atol=1e-5)


def test_the_report_and_the_graph_show_the_events(learned):
    scores = json.loads((learned / "metrics.json").read_text())["held_out"]
    assert (scores["events"], scores["outcome"], scores["possible"]) == (32, 1, 1)
    page = (learned / "report.html").read_text()
    assert page.count("usually switches columns") == 6
    assert "32 held-out events" in page
    assert "as the models imagine it" in page
    graph = mirage_tl.load_graph(learned)
    assert (graph.plan == 0).sum() == 64
    assert graph.observation.shape == (graph.num_nodes, 21)


def test_data_with_no_actions_is_refused_before_anything_is_written(panels, tmp_path):
    data = {key: rows for key, rows in panels("toggle").data.items() if key != "actions"}
    with pytest.raises(mirage_tl.errors.InputError, match="no actions"):
        mirage_tl.run("offline-events", data=data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_settings_of_the_environment_hold_beside_its_id(capsys):
    command = ["run", "offline-events", "--env", "scene-v0", "env.episode_steps=30"]
    assert main([*command, "--print-config"]) == 0
    assert "episode_steps: 30" in capsys.readouterr().out


def test_collected_actions_give_the_collected_observations_in_an_untouched_environment():
    protocol = PlayProtocol.named("puzzle-3x3-play")._replace(rows=70)
    data = Player(protocol).episodes(1, np.random.default_rng(0))
    assert np.diff(data["button_states"], axis=0).any(1).sum() == 2
    env = make_benchmark_env("puzzle-3x3-v0", terminate_at_goal=False, mode="data_collection")
    seen = [env.reset(seed=int(np.random.default_rng(0).integers(2**32, size=2)[0]))[0]]
    seen += [env.step(action)[0] for action in data["actions"][:-1]]
    np.testing.assert_allclose(seen, data["observations"], atol=2e-3)


@pytest.mark.slow
def test_a_dataset_does_not_depend_on_the_number_of_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(RegeneratePlay, "episodes_at_once", 1)
    stage, made = RegeneratePlay(dataset="cube-single-play", transitions=2000), []
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        made.append(stage.arrays(0, tmp_path))
    np.testing.assert_equal(*made)
    assert made[0]["observations"].shape == (2002, 28)


def test_the_shipped_puzzle_agent_imagines_the_longest_task():
    seen, info = make_benchmark_env("puzzle-4x6-v0").reset(seed=0, options={"task_id": 5})
    route = mirage_tl.load("puzzle-4x6-play").plan(seen, info["goal"])
    lights = route.states[:, 20::4].reshape(-1, 4, 6)
    assert route.imagined.tolist() == [True] * 24
    np.testing.assert_array_equal(lights[-1].ravel(), info["goal"][20::4])
    rows, columns = np.indices((4, 6))
    crosses = [abs(rows - row) + abs(columns - column) <= 1 for row, column in np.ndindex(4, 6)]
    assert {each.tobytes() for each in np.diff(lights, axis=0) != 0} == {
        c.tobytes() for c in crosses
    }


@pytest.mark.slow
def test_the_shipped_cube_agent_acts_and_its_transforms_suit_torchrl():
    agent, task = mirage_tl.load("cube-triple-play"), BenchmarkTask(id="cube-triple-v0")
    assert task.play(agent, 1, seed=0)["goals"].tolist() == [1]
    check_env_specs(with_transforms(task.env(2, "cpu"), agent.make_transforms()))
