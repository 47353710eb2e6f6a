import json
import os
import shutil
import zipfile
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
from mirage_tl.data import downloads, export
from mirage_tl.data.datasets import teleports, unbroken
from mirage_tl.errors import InputError
from mirage_tl.graph.edits import bridge_numbers
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.maze.damage import Damage
from mirage_tl.maze.graph_score import crosses_wall
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.task import MazeTask
from mirage_tl.runs.config import CONFIGS, load_config
from mirage_tl.runs.pipeline import Pipeline
from mirage_tl.runs.run import Run
from mirage_tl.runs.trajectories import GivenData

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

QUICK = ["encoder.steps=60", "strides.steps=300", "inverse.steps=4", "forward.steps=4"]
QUICK += ["trainer.enable_progress_bar=false"]


@pytest.fixture(autouse=True)
def own_caches_and_no_network(tmp_path, monkeypatch):
    class ConnectError(Exception):
        """As httpx's, it is no `OSError`."""

    def fail(*_, **__):
        raise ConnectError("no route to host")

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(downloads, "_OGBENCH_FOLDER", "./")
    monkeypatch.setattr("minari.download_dataset", fail)
    monkeypatch.setattr("ogbench.download_datasets", fail)


@pytest.fixture
def fetched(monkeypatch):
    """The names that have been downloaded, from servers that have `flat_arrays` under each."""

    def from_minari(name, force_download=False):
        print("Downloading")
        if force_download or not Path("minari", name).exists():
            names.append(name)
            shutil.rmtree(Path("minari", name), ignore_errors=True)
            write_minari(name, [flat_arrays()["observations"]])

    def from_ogbench(wanted, folder):
        print("Downloading")
        if not Path(folder, f"{wanted[0]}.npz").exists():
            names.extend(wanted)
            save(f"{wanted[0]}.npz", flat_arrays())

    names = []
    monkeypatch.setattr("minari.download_dataset", from_minari)
    monkeypatch.setattr("ogbench.download_datasets", from_ogbench)
    return names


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


def write_minari(name, episodes, missing=0, bounds=(-1, 1)):
    def buffer(states):
        steps, seen = len(states) - 1, states[: len(states) - missing]
        seen = {
            "observation": seen[:, 2:],
            "achieved_goal": seen[:, :2],
            "desired_goal": seen[:, :2],
        }
        actions = np.interp(np.random.default_rng(0).uniform(0.3, 0.9, (steps, 8)), (0, 1), bounds)
        actions = actions.astype(np.float32)
        flags = [False] * steps
        return EpisodeBuffer(
            None, None, None, seen, actions, [0.0] * steps, flags, [*flags[1:], True]
        )

    widths = {"observation": 27, "achieved_goal": 2, "desired_goal": 2}
    space = Dict({key: Box(-np.inf, np.inf, (n,), np.float64) for key, n in widths.items()})
    minari.create_dataset_from_buffers(
        name, list(map(buffer, episodes)), observation_space=space, action_space=Box(*bounds, (8,))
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
    data = load_dataset({"observations": position, "positions": scale * position})
    assert data["episode"].bincount().tolist() == lengths


def test_a_teleport_stays_in_its_flagged_episode():
    arrays = flat_arrays() | {"terminals": np.arange(120) == 119}
    folder = write_minari("a-v0", [arrays["observations"]])
    for source in (arrays, save("a.npz", arrays), folder):
        data = load_dataset(source)
        assert not data["episode"].any()
        assert teleports(data).nonzero()[:, 0].tolist() == [39, 79]
        assert unbroken(data).bincount().tolist() == [40] * 3
    from_d4rl = arrays | {"infos/goal": np.zeros((120, 2))}
    assert load_dataset(from_d4rl, position=())["episode"].bincount().tolist() == [40] * 3


def test_the_moves_of_a_thing_that_mostly_lies_still_are_kept():
    block = np.zeros((20, 51, 29))
    block[..., :2] = np.random.default_rng(0).uniform(0, 0.3, (20, 1, 2))
    block[:, 25:, 0] += 0.02
    data = load_dataset(write_minari("nudges-v0", block))
    assert data["episode"].bincount().tolist() == [51] * 20
    assert not teleports(data).any()


@pytest.mark.parametrize(
    ("width", "actions", "has_position"),
    [(29, 8, True), (107, 8, True), (4, 2, True), (2, 2, True)]
    + [(*widths, False) for widths in [(27, 8), (105, 8), (28, 5), (29, 5), (4, 1), (2, 1)]]
    + [(width, None, False) for width in (29, 4, 2)],
)
def test_only_a_known_robots_widths_give_a_position(width, actions, has_position):
    states = torch.randn(50, width)
    data = load_dataset({"observations": states, "actions": actions and torch.randn(50, actions)})
    assert ("achieved_goal" in data) == has_position
    assert has_position or torch.equal(data["observation"], states)


def test_an_ant_is_known_by_its_velocity_and_not_by_a_look_alike_width():
    arrays = flat_arrays()
    assert "achieved_goal" in load_dataset({"observations": arrays["observations"]})
    arrays["observations"] = np.roll(arrays["observations"], -2, axis=1)  # x and y come last
    assert "achieved_goal" not in load_dataset(arrays)
    data, expected = load_dataset(arrays, position=[-2, -1]), load_dataset(flat_arrays())
    assert (data == expected).all()
    assert load_dataset(flat_arrays(), position=[])["observation"].shape == (120, 29)
    for columns in ([0, 29], [1, -28], [0.5], "xy", 2):
        with pytest.raises(InputError, match="position"):
            load_dataset(arrays, position=columns)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        torch.tensor,
        lambda rows: torch.tensor(rows).double().requires_grad_(),
        lambda rows: list(torch.tensor(rows)),
        lambda rows: rows[::-1].copy()[::-1],
        lambda rows: np.broadcast_to(rows.astype(">f4"), rows.shape),  # and so read-only
    ],
)
def test_arrays_may_be_lists_or_tensors(convert):
    arrays = flat_arrays()
    data = load_dataset({name: convert(rows) for name, rows in arrays.items()})
    assert (data == load_dataset(arrays)).all()
    assert (load_dataset(data) == data).all()


def test_each_episode_may_have_one_more_observation_than_steps():
    steps = {"actions": [1, 2, 3, 4, 5], "terminals": [0, 1, 0, 0, 0]}
    data = load_dataset({"observations": np.arange(7)} | steps)
    assert data["episode"].tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert data["action"][:, 0].tolist() == [1, 2, 0, 3, 4, 5, 0]
    data = load_dataset({"observations": np.arange(6), "actions": steps["actions"]})
    assert data["action"][:, 0].tolist() == [1, 2, 3, 4, 5, 0]
    compact = {"terminals": [0, 1, 1, 0, 1, 1], "valids": [1, 1, 0, 1, 1, 0]}
    data = load_dataset({"observations": np.arange(6)} | compact)
    assert data["episode"].tolist() == [0, 0, 0, 1, 1, 1]


def test_images_stay_bytes_and_a_goal_dictionary_gives_the_position():
    images, places = np.arange(240, dtype=np.uint8).reshape(5, 4, 4, 3), np.arange(10).reshape(5, 2)
    data = load_dataset({"observations": {"observation": images, "achieved_goal": places}})
    torch.testing.assert_close(data["observation"], torch.tensor(images))
    torch.testing.assert_close(data["achieved_goal"], torch.tensor(places).float())
    assert load_dataset(data, position=()).to_dict().keys() == {"observation", "episode"}
    assert load_dataset(data, position=())["observation"].shape == images.shape


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "lacks 'observations': it has nothing"),
        (np.zeros((5, 2)), "not a ndarray"),
        ({"observations": [[1, 2], [3]]}, "observations must be rows of numbers"),
        ({"observations": [["a"], ["b"]]}, "observations must be real numbers"),
        ({"observations": None}, "observations must be real numbers"),
        ({"observations": []}, r"not of the shape \(0,\)"),
        ({"observations": [[1, 2]]}, "no transition"),
        ({"observations": [1, 1e300]}, "infinity in row 1"),
        ({"observations": {"pixels": [1, 2]}}, "lacks 'observation': it has pixels"),
        ({"observations": [1, 2, 3, 4], "actions": [1, 2]}, "actions have 2 rows"),
        ({"observations": [1, 2, 3], "positions": [1, 2]}, "positions have 2 rows"),
        ({"observations": [1, 2], "actions": np.zeros((2, 2, 2))}, "actions must be rows"),
    ],
)
def test_bad_arrays_are_named(source, message):
    with pytest.raises(InputError, match=message):
        load_dataset(source)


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
        (lambda a: a | {"observations": np.zeros((120, 4, 4))}, "observation (4, 4)"),
        (lambda a: a | {"observations": a["observations"][:, :20]}, "observation (20,)"),
        (lambda a: a | {"actions": a["actions"][:, :2]}, "action (2,)"),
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
    with pytest.raises(InputError, match=f"{name}.* is truncated or damaged"):
        load_dataset(name)


@pytest.mark.parametrize("name", ["observations", "actions", "terminals"])
@pytest.mark.parametrize("shape", [(10**10, 29), (120, 10**9), (10**7, 64, 64, 3)])
def test_a_tiny_file_that_declares_a_huge_shape_is_refused_unread(name, shape):
    others = {key: rows for key, rows in flat_arrays().items() if key != name}
    with h5py.File(save("huge.hdf5", others), "a") as file:
        file.create_dataset(name, shape, "f4", chunks=True)
    with zipfile.ZipFile(save("huge.npz", others), "a") as file, file.open(f"{name}.npy", "w") as f:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(f, header)
    folder = write_minari("huge-v0", [flat_arrays()["observations"]])
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file.create_dataset(f"episode_0/infos/{name}", shape, "f4", chunks=True)
    for source in ("huge.hdf5", "huge.npz", folder):
        with pytest.raises(InputError, match=r"huge.*it declares .* bytes of arrays"):
            load_dataset(source)


@pytest.mark.parametrize("kind", ["storage", "link", "virtual"])
@pytest.mark.parametrize("is_minari", [False, True])
def test_an_hdf5_file_reads_no_other_file(kind, is_minari):
    source, name = save("a.hdf5", flat_arrays()), "actions"
    path = source
    if is_minari:
        source = write_minari("a-v0", [flat_arrays()["observations"]])
        path, name = source / "data/main_data.hdf5", "episode_0/actions"
    other = str(Path(save("private.hdf5", flat_arrays())).resolve())
    with h5py.File(path, "a") as file:
        del file[name]
        if kind == "storage":
            file.create_dataset(name, (120, 8), "u1", external=[(other, 0, 960)])
        elif kind == "link":
            file[name] = h5py.ExternalLink(other, "actions")
        else:
            layout = h5py.VirtualLayout((120, 8), "f8")
            layout[:] = h5py.VirtualSource(other, "actions", (120, 8))
            file.create_virtual_dataset(name, layout)
    with pytest.raises(InputError, match=f"{name} is stored in another file"):
        load_dataset(source)


@pytest.mark.parametrize("name", ["data", "data/main_data.hdf5", "data/metadata.json"])
def test_a_minari_folder_has_no_link_out_of_itself(name):
    folder = write_minari("a-v0", [flat_arrays()["observations"]])
    Path("linked").symlink_to(folder)
    assert len(load_dataset("linked")) == 120  # the user's own link is followed
    (folder / name).symlink_to((folder / name).rename("private").resolve())
    with pytest.raises(InputError, match="is a link that leaves"):
        load_dataset(folder)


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


NAMES = ["D4RL/antmaze/umaze-v1", "antmaze-giant-stitch-v0"]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_downloaded_once_and_leaves_json_alone(name, fetched, capsys):
    assert main(["inspect", name, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["action_size"] == 8
    assert len(load_dataset(name)) == 120
    assert fetched == [name]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("interrupt", [Path.unlink, lambda path: os.truncate(path, 3000)])
def test_an_interrupted_download_is_repaired(name, interrupt, fetched):
    whole, path = load_dataset(name), downloads.locate(name)
    interrupt(path / "main_data.hdf5" if path.is_dir() else path)
    assert (load_dataset(name) == whole).all()
    assert fetched == [name] * 2


@pytest.mark.parametrize("name", NAMES)
def test_no_network_is_named(name):
    with pytest.raises(InputError, match=f"{name} .*could not be downloaded: no route to host"):
        load_dataset(name)


def test_each_name_goes_to_its_own_library(fetched):
    plain = ["antsoccer-arena-navigate", "cube-single-play", "scene-play", "puzzle-3x3-noisy"]
    plain += ["visual-antmaze-medium-stitch", "powderworld-easy-play"]
    variants = ["antmaze-large-navigate-singletask-task2", "cube-double-play-oraclerep"]
    for name in [*plain, *variants, "scene-play-singletask"]:
        load_dataset(f"{name}-v0")
    files = [*plain, "antmaze-large-navigate", "cube-double-play"]
    assert sorted(path.stem for path in Path().glob("*.npz")) == sorted(f"{n}-v0" for n in files)
    for name in ("antmaze-umaze-v2", "maze2d-large-v1", "hopper-medium-replay-v2"):
        with pytest.raises(InputError, match=r"from D4RL.*\.hdf5"):
            load_dataset(name)
    assert len(fetched) == len(files)


def test_a_dataset_from_minari_0_4_is_named():
    folder = write_minari("old-v0", [flat_arrays()["observations"]])
    (folder / "data/metadata.json").unlink()
    for source in (folder, folder / "data/main_data.hdf5"):
        with pytest.raises(InputError, match=r"Minari 0\.4"):
            load_dataset(source)


def test_inspect_writes_over_its_own_picture_only(capsys):
    path, photo = save("a.npz", flat_arrays()), Path("photo.png")
    photo.write_bytes(b"\x89PNG of my own")
    for picture in (Path(path), photo):
        before = picture.read_bytes()
        assert main(["inspect", path, "--picture", str(picture)]) == 2
        assert "--picture" in capsys.readouterr().err
        assert picture.read_bytes() == before
    assert [main(["inspect", path, "--picture", "map.png"]) for _ in range(2)] == [0, 0]


def test_commands_take_data_with_no_position_or_with_the_users(capsys):
    arrays = flat_arrays()
    path = save("a.npz", arrays | {"observations": arrays["observations"][:, ::-1][:, 5:]})
    command = ["graph", *QUICK, "encoder.steps=4", "strides.steps=4", "--data", path, "--out"]
    for flags, size in (([], None), (["--position", "23", "22"], 2)):
        assert main(["inspect", path, "--json", *flags]) == 0
        summary = json.loads(capsys.readouterr().out)
        assert summary["goal_size"] == size
        assert Path(summary["picture"]).read_bytes().startswith(b"\x89PNG")
        assert main([*command, "run", *flags]) == 0
        assert (load_graph("run").pos is None) == (size is None)
        capsys.readouterr()
    assert not crosses_wall(load_graph("run").pos[:, None].expand(-1, 2, 2), Maze.of("umaze")).any()


@pytest.mark.parametrize("bounds", [(0, 1), (-0.4, 0.4), (-30, 10)])
def test_actions_are_read_in_the_range_that_the_data_declares(bounds):
    def actions(source):
        return GivenData(source=source).build(MazeTask(), Damage(), seed=0)["action"]

    episodes = np.split(flat_arrays()["observations"], 3)
    expected = load_dataset(write_minari("unit-v0", episodes))["action"]
    torch.testing.assert_close(actions("unit-v0"), expected, atol=0, rtol=0)
    torch.testing.assert_close(actions(write_minari("own-v0", episodes, bounds=bounds)), expected)


def test_a_runs_actions_are_given_back_and_exported_in_their_own_units():
    arrays = flat_arrays()
    arrays["actions"] = 20 + 10 * arrays["actions"]
    run = Run.open(mirage_tl.run(data=arrays, env={"maze": None}, until="trajectories", out="run"))
    assert run.get("trajectories")["action"].abs().max() == 1
    export.write_minari(run.get("trajectories"), run.get("robot"), Path("exported"), "mine-v0")
    for source in ("run", "exported"):
        torch.testing.assert_close(load_dataset(source)["action"], load_dataset(arrays)["action"])


def idling():
    """Thirty episodes that cross the top of the U, and then stay at its end."""
    x = np.tile(np.linspace(-4, 36, 400).clip(max=4), 30)
    states = ant_states(np.stack([x, 4 + 0 * x], axis=1), seconds=1e9)
    states[:, 15:17] = 0
    actions = np.random.default_rng(0).uniform(-1, 1, (12_000, 8))
    return {"observations": states, "actions": actions, "terminals": np.arange(12_000) % 400 == 399}


def test_the_papers_recipe_keeps_every_row():
    changes = {"data": save("a.npz", idling())}
    states = {
        name: Pipeline(Path("run"), load_config(name, changes=changes)).specs.states
        for name in ("paper", "paper-scaled", "umaze")
    }
    assert states["paper"] == states["paper-scaled"] == 12_000
    assert states["umaze"] < 6000


@pytest.mark.parametrize("recipe", ["tuned", "paper"])
@pytest.mark.parametrize("row", sorted(path.stem for path in CONFIGS.glob("rows/*.yaml")))
def test_every_row_of_the_table_takes_data(row, recipe):
    settings = [f"recipe={recipe}", "graph.nodes=20", f"data={save('a.npz', flat_arrays())}"]
    run = Pipeline(Path("run"), load_config(row, settings))
    run.check()
    assert ("explorer" in run.closure(*run.targets)) == (recipe == "tuned")  # which imitates it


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
    assert not crosses_wall(graph.pos[graph.edge_index.T], Maze.of("umaze")).any()
    assert shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)[0].isfinite().all()


def test_a_real_d4rl_point_maze(real, capsys):
    path = str(real / "maze2d-umaze.hdf5")
    assert main(["inspect", path, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["episodes"], summary["transitions"], summary["action_size"]) == (1, 19_999, 2)
    assert Path(summary["picture"]).read_bytes().startswith(b"\x89PNG")
    assert main(["graph", *QUICK, "--data", path, "--out", "run"]) == 0
    graph = load_graph("run")
    assert Run.open("run").specs.robot.endswith("point")
    assert (graph.pos[graph.edge_index[0]] - graph.pos[graph.edge_index[1]]).norm(
        dim=-1
    ).max() < 0.8
    assert not bridge_numbers(graph).any()


def test_a_real_ogbench_route_with_no_actions_still_gives_a_graph(real, capsys):
    path = str(real / "ogbench-large-task1.npz")
    assert "action" not in load_dataset(path)
    command = ["graph", *QUICK, "--data", path, "--out", "run", "--maze", "ogbench-large"]
    assert main(command) == main(command) == 0
    assert "no actions, so it cannot serve the forward model" in capsys.readouterr().out
    graph = load_graph("run")
    assert not crosses_wall(graph.pos[graph.edge_index.T], Maze.of("ogbench-large")).any()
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
    config = CONFIGS / "encoder.yaml"
    data = ["--data.path", save("a.npz", flat_arrays()), "--model.steps", "2"]
    assert main(["fit", "--config", str(config), *data]) == 0
    assert Run.open("lightning_logs/version_0/run").has("encoder")
