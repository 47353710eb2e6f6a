import json
import os
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

import mirage_tl
from mirage_tl import load_dataset, load_graph
from mirage_tl.cli import main
from mirage_tl.config import EnvConfig
from mirage_tl.data import formats
from mirage_tl.data.datasets import episode_ends
from mirage_tl.errors import InputError
from mirage_tl.evaluation.graph_score import crosses_wall
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.runs import Run

QUICK = ["encoder.steps=60", "strides.steps=300", "inverse.steps=4", "forward.steps=4"]
QUICK += ["trainer.enable_progress_bar=false"]


@pytest.fixture(autouse=True)
def own_minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture
def real():
    if "MIRAGE_TEST_DATA" not in os.environ:
        pytest.skip("MIRAGE_TEST_DATA does not name the folder of real files")
    return Path(os.environ["MIRAGE_TEST_DATA"])


def ant_states(position, seconds=0.05):
    """[rows, 29]: an upright ant whose velocities fit its motion."""
    states = np.zeros((len(position), 29))
    states[:, :2], states[:, 3], states[:, 15:17] = (
        position,
        1,
        np.gradient(position, axis=0) / seconds,
    )
    return states


def flat_arrays(seconds=0.05):
    """Three episodes of 40 states, along the top, the side and the bottom of the U."""
    along = np.linspace(-4, 4, 40)
    routes = [(along, 4 + 0 * along), (4 + 0 * along, along), (along, -4 + 0 * along)]
    return {
        "observations": np.concatenate([ant_states(np.stack(r, 1), seconds) for r in routes]),
        "actions": np.random.default_rng(0).uniform(-1, 1, (120, 8)),
        "terminals": np.arange(120) % 40 == 39,
    }


def save(path, arrays):
    if path.endswith(".npz"):
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def write_minari(name, episodes, missing=0):
    def buffer(states):
        steps, seen = len(states) - 1, states[: len(states) - missing]
        seen = {
            "observation": seen[:, 2:],
            "achieved_goal": seen[:, :2],
            "desired_goal": seen[:, :2],
        }
        actions = np.random.default_rng(0).uniform(-1, 1, (steps, 8)).astype(np.float32)
        flags = [False] * steps
        return EpisodeBuffer(
            None, None, None, seen, actions, [0.0] * steps, flags, [*flags[1:], True]
        )

    widths = {"observation": 27, "achieved_goal": 2, "desired_goal": 2}
    space = Dict({key: Box(-np.inf, np.inf, (n,), np.float64) for key, n in widths.items()})
    minari.create_dataset_from_buffers(
        name, list(map(buffer, episodes)), observation_space=space, action_space=Box(-1, 1, (8,))
    )
    return Path("minari", name)


def test_every_format_gives_the_same_trajectories():
    arrays = flat_arrays()
    data = load_dataset(save("my data.npz", arrays))
    assert data["episode"].tolist() == [0] * 40 + [1] * 40 + [2] * 40
    np.testing.assert_allclose(data["achieved_goal"], arrays["observations"][:, :2], atol=1e-6)
    np.testing.assert_allclose(data["observation"], arrays["observations"][:, 2:], atol=1e-6)
    np.testing.assert_allclose(
        data["action"], arrays["actions"] * ~arrays["terminals"][:, None], atol=1e-6
    )
    assert (load_dataset(save("d4rl.hdf5", arrays)) == data).all()
    folder = write_minari("mine/u-v1", np.split(arrays["observations"], 3))
    for source in ("mine/u-v1", folder, folder / "data", folder / "data/main_data.hdf5"):
        assert (load_dataset(source).exclude("action") == data.exclude("action")).all()


def test_minari_episodes_that_lack_their_last_observation():
    data = load_dataset(
        write_minari("old-v0", np.split(flat_arrays()["observations"], 3), missing=1)
    )
    assert data["episode"].bincount().tolist() == [39] * 3


def test_d4rl_flags_in_mid_stride_are_no_ends_and_unflagged_teleports_are():
    arrays = flat_arrays() | {"terminals": np.arange(120) == 10, "timeouts": np.arange(120) == 60}
    assert load_dataset(save("flags.hdf5", arrays))["episode"].bincount().tolist() == [40] * 3


@given(
    st.lists(st.integers(5, 60), min_size=1, max_size=8),
    st.sampled_from([1e-3, 1, 1e3]),
    st.booleans(),
)
def test_teleports_are_found_at_any_scale_and_after_idling(lengths, scale, idles):
    speeds = [
        np.where(idles & (np.arange(n) > 4), 0, 0.1 + 0.05 * np.sin(range(n))) for n in lengths
    ]
    position = np.concatenate(
        [np.stack([each.cumsum(), 0 * each + 3 * i], 1) for i, each in enumerate(speeds)]
    )
    recording = formats.Recording(position, scale * position, None, np.zeros(len(position), bool))
    assert episode_ends(recording).nonzero()[0].tolist() == (np.cumsum(lengths) - 1).tolist()


def with_nan(arrays):
    arrays["observations"][7, 5] = np.nan
    return arrays


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_nan, "NaN or infinity in row 7"),
        (lambda a: {"actions": a["actions"]}, "lacks 'observations': it has actions"),
        (lambda a: a | {"actions": a["actions"][:50]}, "actions have 50 rows"),
        (lambda a: a | {"observations": np.zeros((120, 4, 4))}, "not of the shape (120, 4, 4)"),
        (lambda a: a | {"observations": a["observations"][:, :20]}, "observation 18"),
        (lambda a: a | {"actions": a["actions"][:, :2]}, "action 2"),
        (lambda a: flat_arrays(seconds=0.1), "It fits env.robot=ogbench-ant"),
        (
            lambda a: a | {"observations": ant_states(a["observations"][:, :2] * [-1, 1], 1e9)},
            "another maze",
        ),
    ],
)
def test_bad_data_is_named_before_anything_is_written(suffix, change, message, capsys):
    path = save(f"bad{suffix}", change(flat_arrays()))
    assert main(["run", "smoke", "graph.nodes=8", "--data", path, "--out", "run"]) == 2
    error = capsys.readouterr().err
    assert path in error
    assert message in error
    assert not Path("run").exists()


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("name", ["a.npz", "a.hdf5", "a-v0"])
def test_a_truncated_file_is_named(name, kept):
    arrays = flat_arrays()
    path = Path(save(name, arrays)) if "." in name else None
    path = path or write_minari(name, [arrays["observations"]]) / "data/main_data.hdf5"
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name}: it is truncated or damaged"):
        load_dataset(name)


def test_too_many_rows_are_refused_unread():
    with h5py.File("huge.hdf5", "w") as file:
        file.create_dataset("observations", (10**10, 29), "f4", chunks=True)
    with pytest.raises(InputError, match="the limit is 20000000"):
        load_dataset("huge.hdf5")


def test_reading_runs_no_code():
    class Toucher:
        def __reduce__(self):
            return Path.touch, (Path("touched"),)

    np.savez("pickled.npz", observations=np.array([[Toucher()] * 2]))
    with pytest.raises(InputError, match=r"pickled\.npz"):
        load_dataset("pickled.npz")
    assert not Path("touched").exists()
    metadata = write_minari("a-v0", [flat_arrays()["observations"]]) / "data/metadata.json"
    stored = json.loads(metadata.read_text())
    del stored["action_space"]  # Minari would now build the environment that the file names
    metadata.write_text(json.dumps(stored))
    with pytest.raises(InputError, match="lacks 'action_space'"):
        load_dataset("a-v0")


def test_an_id_or_a_name_is_downloaded_once(monkeypatch):
    def download(name, *_):
        fetched.append(name)
        if isinstance(name, list):
            return save(f"{name[0]}.npz", flat_arrays())
        return write_minari(name, [flat_arrays()["observations"]])

    fetched = []
    monkeypatch.setattr(formats, "_OGBENCH_FOLDER", "./")
    monkeypatch.setattr("minari.download_dataset", download)
    monkeypatch.setattr("ogbench.download_datasets", download)
    for name in ["D4RL/antmaze/umaze-v1", "antmaze-giant-stitch-v0"] * 2:
        assert len(load_dataset(name)) == 120
    assert fetched == ["D4RL/antmaze/umaze-v1", ["antmaze-giant-stitch-v0"]]


def test_one_way_data_that_mostly_idles_gives_an_even_true_graph():
    """As Minari's umaze-v1: one route, then three quarters of the steps at the goal."""
    random, episodes = np.random.default_rng(0), []
    for _ in range(60):
        corners = np.array([[-4, 4], [3.5, 3.5], [3.5, -3.5], [-4, -4]]) + random.uniform(
            -0.7, 0.7, (4, 2)
        )
        route = np.stack(
            [np.interp(np.arange(700), [0, 60, 115, 175], axis) for axis in corners.T], 1
        )
        sway = 0.15 * np.sin(np.arange(700)[:, None] / [5, 7] + random.uniform(0, 7, 2))
        episodes.append(ant_states(route + sway))
    write_minari("D4RL/antmaze/umaze-v1", episodes)
    assert main(["graph", *QUICK, "--data", "D4RL/antmaze/umaze-v1", "--out", "run"]) == 0
    graph = load_graph("run")
    assert ((graph.pos - torch.tensor([-4, -4])).norm(dim=-1) < 1.5).float().mean() < 0.25
    assert not crosses_wall(graph.pos[graph.edge_index.T], EnvConfig()).any()
    assert shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)[0].isfinite().all()


def test_a_real_d4rl_point_maze(real, capsys):
    path = str(real / "maze2d-umaze.hdf5")
    assert main(["inspect", path, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["episodes"], summary["transitions"], summary["action_size"]) == (1, 19_999, 2)
    assert Path(summary["picture"]).read_bytes().startswith(b"\x89PNG")
    assert main(["graph", *QUICK, "--data", path, "--out", "run"]) == 0
    graph = load_graph("run")
    assert Run.open("run").config.env.robot == "point"
    assert (graph.pos[graph.edge_index[0]] - graph.pos[graph.edge_index[1]]).norm(
        dim=-1
    ).max() < 0.8
    assert "bridge" not in graph


def test_a_real_ogbench_route_with_no_actions_still_gives_a_graph(real, capsys):
    path = str(real / "ogbench-large-task1.npz")
    assert "action" not in load_dataset(path)
    command = ["graph", *QUICK, "--data", path, "--out", "run", "--maze", "ogbench-large"]
    assert main(command) == main(command) == 0
    assert "no actions, so it cannot serve the forward model" in capsys.readouterr().out
    graph = load_graph("run")
    assert not crosses_wall(graph.pos[graph.edge_index.T], Run.open("run").config.env).any()
    assert shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)[0].isfinite().all()
    assert main(["run", "offline", "--data", path, "--maze", "ogbench-large"]) == 2
    assert "cannot serve offline learning" in capsys.readouterr().err


def test_stock_minari_opens_what_collect_writes(tiny_command, tiny_run):
    command = ["collect", *tiny_command[1:], "--id", "mine/umaze-v0"]
    assert main(command) == 0
    explored, dataset = load_dataset(tiny_run), minari.load_dataset("mine/umaze-v0")
    assert dataset.total_steps == len(explored) - dataset.total_episodes
    first = explored[explored["episode"] == 0]
    close = {"rtol": 0, "atol": 1e-3 if torch.cuda.is_available() else 0}  # its sums vary in order
    np.testing.assert_allclose(
        dataset[0].observations["observation"], first["observation"], **close
    )
    np.testing.assert_allclose(dataset[0].actions, first["action"][:-1], **close)
    assert "mine/umaze-v0" in minari.list_local_datasets()
    assert main(command) == 2  # it never writes over a dataset


def test_fit_takes_a_dataset():
    config = Path(mirage_tl.__file__).parent / "configs/encoder.yaml"
    data = ["--data.path", save("a.npz", flat_arrays()), "--model.config.steps", "2"]
    assert main(["fit", "--config", str(config), *data]) == 0
    assert Run.open("lightning_logs/version_0/run").has("encoder")
