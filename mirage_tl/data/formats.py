"""Reading arrays, and Minari's, OGBench's and D4RL's files, as they were recorded."""

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from mirage_tl.errors import InputError
from mirage_tl.parts.values import MAX_STATES

_FLAGS = ("terminals", "timeouts")
_KEYS = ("observations", "actions", "positions", "valids", *_FLAGS)
_MOST_COMPRESSED = 2000  # bytes of arrays for each byte of a file: deflate's limit is 1,032
_SMALL = 2**28  # bytes of arrays that any file may declare
_LIBRARY_FAULTS = (OSError, ValueError, LookupError, EOFError, AssertionError, TypeError)


@dataclass
class Recording:
    """One row a state, in the source's own types. `ends` flags each episode's last row."""

    observation: np.ndarray
    position: np.ndarray | None
    action: np.ndarray | None
    ends: np.ndarray
    ends_are_sure: bool = True


def read_recording(path: Path) -> Recording:
    """From a path that `locate` gave. An `InputError` has the cause: the caller names the file."""
    try:
        if (path / "metadata.json").is_file():
            return _read_minari(path)
        if path.suffix.lower() == ".npz":
            return _read_ogbench(path)
        if path.suffix.lower() in (".hdf5", ".h5"):
            return _read_d4rl(path)
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"it does not fit in memory ({error})") from None
    except (*_LIBRARY_FAULTS, RuntimeError, BadZipFile, zlib.error) as error:
        raise InputError(f"it is truncated or damaged ({error})") from None
    raise InputError("it is not a Minari dataset, a run folder, or a .npz, .hdf5 or .pt file")


def _read_ogbench(path: Path) -> Recording:
    npy, size = np.lib.format, 0
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:  # it refuses pickles
        _require(arrays, "observations")
        for name in filter(arrays.__contains__, _KEYS):
            with arrays.zip.open(f"{name}.npy") as member:  # type: ignore[union-attr]
                is_first = npy.read_magic(member) == (1, 0)
                header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                shape, _, dtype = header(member)
            size += math.prod(shape) * dtype.itemsize
        _check_declared(size, path)
        return from_arrays(arrays)


def _read_d4rl(path: Path) -> Recording:
    import h5py

    with h5py.File(path) as file:
        _check_hdf5(file, path)
        if "episode_0" in file:
            raise InputError(
                "it is a Minari dataset with no metadata.json, as Minari 0.4 and earlier wrote "
                "them: download its newer version, or record it again"
            )
        recording = from_arrays(file)
    recording.ends_are_sure = False
    return recording


def _check_hdf5(file: Any, path: Path) -> None:
    """Refuses a file whose arrays lie in other files, or that cannot hold what it declares."""
    from h5py import h5d, h5l, h5o

    links: dict[bytes, int] = {}
    file.id.links.visit(lambda name, link: links.update({name: link.type}), info=True)
    size = 0
    for name, kind in links.items():
        is_outside = kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT)
        if kind == h5l.TYPE_HARD and isinstance(array := h5o.open(file.id, name), h5d.DatasetID):
            storage = array.get_create_plist()
            is_outside = storage.get_external_count() or storage.get_layout() == h5d.VIRTUAL
            size += math.prod(array.shape or ()) * array.get_type().get_size()
        if is_outside:
            raise InputError(
                f"{name.decode(errors='replace')} is stored in another file, and a dataset may "
                "read nothing outside itself"
            )
    _check_declared(size, path)


def _check_declared(size: int, path: Path) -> None:
    if size > max(_SMALL, _MOST_COMPRESSED * (held := path.stat().st_size)):
        raise InputError(f"it declares {size:,} bytes of arrays, but has only {held:,} bytes")


def _read_minari(folder: Path) -> Recording:
    import h5py
    from minari.dataset.minari_storage import MinariStorage

    # Without its spaces, Minari would import and run the environment that the file names.
    metadata = MinariStorage.read_raw_metadata(folder)
    _require(metadata, "observation_space", "action_space", "total_episodes", "total_steps")
    _check_shape("the episodes", (metadata["total_steps"], 1))
    if (path := folder / "main_data.hdf5").exists():
        with h5py.File(path) as file:
            _check_hdf5(file, path)
    try:
        storage = MinariStorage.read(folder)
    except ImportError as error:  # its message says which extra reads this storage format
        raise InputError(str(error)) from None
    episodes = []
    for episode in storage.get_episodes(range(metadata["total_episodes"])):
        try:
            episodes.append(from_arrays(episode))
        except InputError as error:
            raise InputError(f"episode {episode['id']}: {error}") from None
    columns = zip(*((e.observation, e.position, e.action, e.ends) for e in episodes), strict=True)
    joined: list[Any] = [None if each[0] is None else np.concatenate(each) for each in columns]
    return Recording(*joined)


def action_range(path: Path) -> np.ndarray | None:
    """[2, action]: the bounds of a Minari dataset's actions, if they are finite."""
    if not (path / "metadata.json").is_file():
        return None
    space = json.loads(json.loads((path / "metadata.json").read_bytes())["action_space"])
    bounds = np.array([space.get("low", np.inf), space.get("high", np.inf)], np.float32)
    return bounds if np.isfinite(bounds).all() and (bounds[0] < bounds[1]).all() else None


def from_arrays(arrays: Mapping[str, Any]) -> Recording:
    """From the arrays that `mirage_tl.load_dataset` describes."""
    _require(arrays, "observations")
    seen, positions = arrays["observations"], arrays.get("positions", None)
    if isinstance(seen, Mapping):
        _require(seen, "observation")
        seen, positions = seen["observation"], seen.get("achieved_goal", positions)
    states = _table("observations", seen, any_shape=True)
    position = None if positions is None else _table("positions", positions)
    steps = {
        name: _table(name, values)
        for name in ("actions", "valids", *_FLAGS)
        if (values := arrays.get(name, None)) is not None
    }
    count = len(next(iter(steps.values()), states))
    flags: list[Any] = [steps[name].any(axis=1) for name in _FLAGS if name in steps]
    if "valids" in steps:  # OGBench's compact form, whose `terminals` flag two rows
        flags = [~steps["valids"].all(axis=1)]
    if len({count, *map(len, flags)}) > 1:
        lengths = ", ".join(f"{name} have {len(rows)} rows" for name, rows in steps.items())
        raise InputError(f"{lengths}, and the observations have {len(states)}")
    ends, action = np.any([np.arange(count) == count - 1, *flags], axis=0), steps.get("actions")
    if len(states) == count + ends.sum():  # each episode has its last state too
        after = ends.nonzero()[0] + 1
        ends = np.insert(np.zeros_like(ends), after, True)
        action = None if action is None else np.insert(action, after, 0, axis=0)
    for name, rows in ((next(iter(steps), ""), ends), ("positions", position)):
        if rows is not None and len(rows) != len(states):
            raise InputError(f"{name} have {len(rows)} rows, but observations have {len(states)}")
    is_d4rl = any(str(key).startswith("infos/") for key in arrays.keys())  # noqa: SIM118
    return Recording(states, position, action, ends, bool(flags) and not is_d4rl)


def _require(mapping: Any, *keys: str) -> None:
    if missing := [key for key in keys if key not in mapping]:
        present = ", ".join(map(str, mapping.keys())) or "nothing"
        raise InputError(f"it lacks {missing[0]!r}: it has {present}")


def _check_shape(name: str, shape: tuple[int, ...], any_shape: bool = True) -> None:
    if not shape or (len(shape) > 2 and not any_shape) or not all(shape):
        raise InputError(f"{name} must be rows of numbers, not of the shape {shape}")
    if shape[0] > MAX_STATES:
        raise InputError(f"{name} have {shape[0]} rows, and the limit is {MAX_STATES}")


def _array(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple) and values and torch.is_tensor(values[0]):
        values = torch.stack(values)
    if torch.is_tensor(values):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _table(name: str, values: Any, any_shape: bool = False) -> np.ndarray:
    """[rows, width] finite numbers, or rows of `any_shape`. One number a row is a column."""
    try:
        table = _array(values)
    except ValueError, TypeError, RuntimeError:
        raise InputError(f"{name} must be rows of numbers, all of one shape") from None
    if table.dtype.kind not in "biuf":
        raise InputError(f"{name} must be real numbers, not {table.dtype}")
    _check_shape(name, table.shape, any_shape)
    if table.dtype.kind == "f":
        largest = np.finfo(np.float32).max
        if not -largest <= table.min() <= table.max() <= largest:
            row = (np.abs(table) <= largest).reshape(len(table), -1).all(axis=1).argmin()
            raise InputError(f"{name}: NaN or infinity in row {row}")
    return table[:, None] if table.ndim == 1 else table
