"""Finding a dataset, and reading Minari's, OGBench's and D4RL's files into arrays."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from mirage_tl.errors import InputError
from mirage_tl.parts.values import MAX_STATES

MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")
_OGBENCH_NAME = re.compile(r"(ant|point|humanoid)maze-[a-z]+-(navigate|stitch|explore)-v0")
_OGBENCH_FOLDER = "~/.ogbench/data"
# Flat observations that start with x and y, by their width and that of their actions: the ants'
# and the point masses'. For each, how many leading values the robot's own observation leaves out.
_KNOWN_WIDTHS = {(29, 8): 2, (107, 8): 2, (4, 2): 0, (2, 2): 0}
_LIBRARY_FAULTS = (
    OSError,
    ValueError,
    LookupError,
    EOFError,
    AssertionError,
    TypeError,
    RuntimeError,
)


@dataclass
class Recording:
    """One row a state. `ends` marks the last row of an episode, as far as the file says."""

    observation: np.ndarray
    position: np.ndarray | None
    action: np.ndarray | None
    ends: np.ndarray
    ends_are_sure: bool = True


def locate(source: str | Path) -> Path:
    """The path of a dataset. A Minari id or an OGBench name is downloaded if need be."""
    path, name = Path(source).expanduser(), str(source)
    if path.exists():
        return path
    try:
        if _OGBENCH_NAME.fullmatch(name):
            return _fetch_ogbench(name)
        if MINARI_ID.fullmatch(name):
            return _fetch_minari(name)
    except (*_LIBRARY_FAULTS, ImportError) as error:
        raise InputError(f"{source} is no file, and could not be downloaded: {error}") from None
    raise InputError(f"{source}: no such file or folder, nor is it a Minari id or an OGBench name")


def _fetch_ogbench(name: str) -> Path:
    path = Path(_OGBENCH_FOLDER, f"{name}.npz").expanduser()
    if not path.is_file():
        if find_spec("ogbench") is None:
            raise InputError("that needs OGBench: pip install ogbench")
        import ogbench

        ogbench.download_datasets([name], _OGBENCH_FOLDER)
    return path


def _fetch_minari(name: str) -> Path:
    import minari
    from minari.storage.datasets_root_dir import get_dataset_path

    if not ((path := get_dataset_path(name)) / "data").is_dir():
        minari.download_dataset(name)
    return path


def read_recording(path: Path) -> Recording:
    """Raises `InputError` with the cause. The caller names the file."""
    beside = [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else []
    minari = [each for each in (path / "data", path, *beside) if (each / "metadata.json").is_file()]
    try:
        if minari:
            return _read_minari(minari[0])
        if path.suffix.lower() == ".npz":
            return _read_ogbench(path)
        if path.suffix.lower() in (".hdf5", ".h5"):
            return _read_d4rl(path)
    except InputError:
        raise
    except (*_LIBRARY_FAULTS, BadZipFile, zlib.error) as error:
        raise InputError(f"it is truncated or damaged ({error})") from None
    raise InputError("it is not a Minari dataset, a run folder, or a .npz, .hdf5 or .pt file")


def _read_ogbench(path: Path) -> Recording:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:  # it refuses pickles
        _require(arrays, "observations")
        with arrays.zip.open("observations.npy") as member:  # type: ignore[union-attr]
            first = np.lib.format.read_magic(member) == (1, 0)
            header = (
                np.lib.format.read_array_header_1_0
                if first
                else np.lib.format.read_array_header_2_0
            )
            _check_shape("observations", header(member)[0])
        return from_arrays(arrays)


def _read_d4rl(path: Path) -> Recording:
    import h5py

    with h5py.File(path, "r") as file:
        _require(file, "observations")
        _check_shape("observations", getattr(file["observations"], "shape", ()))
        return from_arrays(file, ends_are_sure=False)


def from_arrays(arrays: Mapping[str, Any], ends_are_sure: bool = True) -> Recording:
    """From `observations` and any of `actions`, `positions`, `terminals` and `timeouts`."""
    _require(arrays, "observations")
    states = _table("observations", arrays["observations"], any_shape=True)
    action = _table("actions", arrays["actions"], len(states)) if "actions" in arrays else None
    ends = np.zeros(len(states), dtype=bool)
    for name in filter(arrays.__contains__, ("terminals", "timeouts")):
        ends |= _table(name, np.reshape(arrays[name], (-1, 1)), len(states))[:, 0] != 0
    if "positions" in arrays:
        position = _table("positions", arrays["positions"], len(states))
        return Recording(states, position, action, ends, ends_are_sure)
    return Recording(*_split_state(states, action), action, ends, ends_are_sure)


def _split_state(states: np.ndarray, action: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The observation, and the position if the widths are those of a known robot."""
    for (width, actions), skipped in _KNOWN_WIDTHS.items():
        if states.shape[1:] == (width,) and (action is None or action.shape[1] == actions):
            return states[:, skipped:], states[:, :2]
    return states, None


def _read_minari(folder: Path) -> Recording:
    from minari.dataset.minari_storage import MinariStorage

    # Without its spaces, Minari would import and run the environment that the file names.
    metadata = MinariStorage.read_raw_metadata(folder)
    _require(metadata, "observation_space", "action_space", "total_episodes", "total_steps")
    _check_shape("the episodes", (metadata["total_steps"], 1))
    try:
        storage = MinariStorage.read(folder)
    except ImportError as error:  # its message says which extra reads this storage format
        raise InputError(str(error)) from None
    episodes = [_episode(each) for each in storage.get_episodes(range(metadata["total_episodes"]))]
    observation, position, action = (
        None if parts[0] is None else np.concatenate(parts) for parts in zip(*episodes, strict=True)
    )
    assert observation is not None
    ends = np.zeros(len(observation), dtype=bool)
    ends[np.cumsum([len(rows) for rows, *_ in episodes]) - 1] = True
    return Recording(observation, position, action, ends)


def _episode(episode: dict[str, Any]) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """T actions come with T + 1 observations or, in some early datasets, with T."""
    seen, where = episode["observations"], f"episode {episode['id']}'s"
    action, position = _table(f"{where} actions", episode["actions"]), None
    if isinstance(seen, dict):
        _require(seen, "observation")
        observation = _table(f"{where} observation", seen["observation"], any_shape=True)
        if "achieved_goal" in seen:
            position = _table(f"{where} achieved_goal", seen["achieved_goal"], len(observation))
    else:
        states = _table(f"{where} observations", seen, any_shape=True)
        observation, position = _split_state(states, action)
    if (missing := len(observation) - len(action)) not in (0, 1):
        raise InputError(f"{where} {len(action)} actions come with {len(observation)} observations")
    return observation, position, np.pad(action, ((0, missing), (0, 0)))


def _require(mapping: Any, *keys: str) -> None:
    if missing := [key for key in keys if key not in mapping]:
        raise InputError(f"it lacks {missing[0]!r}: it has {', '.join(mapping) or 'nothing'}")


def _check_shape(name: str, shape: tuple[int, ...], any_shape: bool = True) -> None:
    if len(shape) < 2 or (len(shape) > 2 and not any_shape) or not all(shape):
        raise InputError(f"{name} must be rows of numbers, not of the shape {shape}")
    if shape[0] > MAX_STATES:
        raise InputError(f"{name} have {shape[0]} rows, and the limit is {MAX_STATES}")


def _table(name: str, values: Any, rows: int | None = None, any_shape: bool = False) -> np.ndarray:
    """Rows of float32, or of `any_shape`. Images stay as bytes."""
    _check_shape(name, np.shape(values), any_shape)
    table = np.asarray(values)
    if table.dtype != np.uint8 or table.ndim == 2:
        table = table.astype(np.float32, copy=False)
    if rows is not None and len(table) != rows:
        raise InputError(f"{name} have {len(table)} rows, but the observations have {rows}")
    if not (finite := np.isfinite(table).reshape(len(table), -1).all(axis=1)).all():
        raise InputError(f"{name}: NaN or infinity in row {finite.argmin()}")
    return table
