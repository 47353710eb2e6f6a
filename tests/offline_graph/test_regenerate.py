import numpy as np
import pytest

from mirage_tl.cli import main
from mirage_tl.envs.benchmark import make_benchmark_env
from mirage_tl.maze import protocols
from mirage_tl.runs.regenerate import Regenerate

pytest.importorskip("ogbench")


@pytest.mark.parametrize("name", ["pointmaze-giant-stitch", "antmaze-giant-stitch"])
def test_the_data_replays_in_the_benchmarks_own_environment(name, tmp_path):
    data = Regenerate(dataset=name, transitions=400).arrays(0, tmp_path)
    env = make_benchmark_env(protocols.Protocol.named(name).env).unwrapped
    env.reset(seed=0)
    assert data["terminals"].nonzero()[0].tolist() == [200, 401]
    for row in range(0, 200, 5):
        env.set_state(data["qpos"][row].astype(float), data["qvel"][row].astype(float))
        seen = env.step(data["actions"][row])[0]
        np.testing.assert_allclose(seen, data["observations"][row + 1], atol=2e-3)
    assert np.linalg.norm(data["qpos"][200, :2] - data["qpos"][0, :2]) > 4


@pytest.mark.parametrize(
    ("name", "theirs"),  # measured on 200 and 50 episodes from OGBench's generate_locomaze.py
    [
        ("pointmaze-giant-stitch", {"step": 0.1921, "clipped": 0.276, "way": 11.4, "jumps": 0}),
        ("pointmaze-teleport-navigate", {"step": 0.1917, "clipped": 0.276, "jumps": 1.18}),
    ],
)
def test_the_data_has_the_statistics_of_the_benchmarks_generator(name, theirs, tmp_path):
    data = Regenerate(dataset=name, transitions=30_000).arrays(0, tmp_path)
    xy = data["observations"].reshape(data["terminals"].sum(), -1, 2)
    steps = np.linalg.norm(np.diff(xy, axis=1), axis=-1)
    ours = {
        "step": pytest.approx(steps[steps < 2].mean(), rel=0.01),
        "clipped": pytest.approx((np.abs(data["actions"]) == 1).mean(), rel=0.03),
        "way": pytest.approx(np.linalg.norm(xy[:, -1] - xy[:, 0], axis=1).mean(), rel=0.08),
        "jumps": pytest.approx((steps > 2).sum() / len(xy), rel=0.35),  # there are only about 35
    }
    assert theirs == {key: ours[key] for key in theirs}


def test_the_expert_takes_the_benchmarks_own_routes():
    env = make_benchmark_env("pointmaze-giant-v0").unwrapped
    routes = protocols.Routes(env)
    for start, goal in np.random.default_rng(0).integers(len(routes.centres), size=(60, 2)):
        theirs = env.get_oracle_subgoal(routes.centres[start], routes.centres[goal])[0]
        np.testing.assert_array_equal(routes.centres[routes.toward[start, goal]], theirs)


def test_a_collection_that_was_cut_short_resumes_to_the_same_data(tmp_path, monkeypatch):
    stage, made = Regenerate(dataset="pointmaze-teleport-stitch", transitions=1200), []
    monkeypatch.setattr(Regenerate, "episodes_at_once", 2)
    whole, collect = stage.arrays(0, tmp_path), protocols.collect_episodes

    def fails_once(*args):
        made.append(args)
        if len(made) == 3:
            raise KeyboardInterrupt
        return collect(*args)

    monkeypatch.setattr(protocols, "collect_episodes", fails_once)
    with pytest.raises(KeyboardInterrupt):
        stage.arrays(0, tmp_path)
    np.testing.assert_equal(stage.arrays(0, tmp_path), whole)
    assert len(made) == 4
    assert not list(tmp_path.iterdir())


def test_collect_writes_a_file_that_the_benchmark_reads_and_overwrites_none(capsys):
    from ogbench.utils import load_dataset

    command = ["collect", "pointmaze-giant-stitch", "collect.transitions=600", "--out", "a.npz"]
    assert main(command) == 0
    assert load_dataset("a.npz")["next_observations"].shape == (600, 2)
    assert main(command) == 2
    assert "already exists" in capsys.readouterr().err
