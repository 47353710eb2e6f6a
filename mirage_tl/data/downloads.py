"""Finding a dataset by its path or name, and downloading it through its own library."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from zipfile import is_zipfile

from mirage_tl.errors import InputError
from mirage_tl.files import refuse_outward_links

MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")
_OGBENCH_NAME = re.compile(
    r"(?P<data>(visual-)?((ant|point|humanoid)maze|antsoccer|cube|scene|puzzle|powderworld)(-\w+)*"
    r"-(navigate|stitch|explore|play|noisy))(-singletask(-task\d+)?|-oraclerep)?-v0"
)
_D4RL_NAME = re.compile(
    r"(antmaze|maze2d|kitchen|pen|hammer|door|relocate|halfcheetah|hopper|walker2d|ant)"
    r"-(u?maze|medium|large|open|random|expert|human|cloned|complete|partial|mixed)(-\w+)*-v\d"
)
_OGBENCH_FOLDER = "~/.ogbench/data"
_MINARI_FILES = ("metadata.json", "main_data.hdf5")


def locate(source: str | Path) -> Path:
    """A dataset's file, or the folder that holds a Minari dataset's files.

    A Minari id or an OGBench name is downloaded, unless a whole copy is cached.
    """
    path = Path(source).expanduser()
    path = path if path.exists() else _fetch(str(source))
    beside = [path.parent] if path.name in _MINARI_FILES else []
    for folder in (path / "data", path, *beside):
        if any((folder / name).exists() for name in _MINARI_FILES):
            refuse_outward_links(path if path.is_dir() else folder)
            return folder if (folder / "metadata.json").exists() else folder / "main_data.hdf5"
    return path


def _fetch(name: str) -> Path:
    is_whole: Callable[[Path], bool]
    if match := _OGBENCH_NAME.fullmatch(name):  # the variants of a task share one file
        path = Path(_OGBENCH_FOLDER, f"{match['data']}-v0.npz").expanduser()
        is_whole, download = is_zipfile, _download_ogbench
    elif MINARI_ID.fullmatch(name):
        from minari.storage.datasets_root_dir import get_dataset_path

        path, is_whole, download = get_dataset_path(name), _is_whole_minari, _download_minari
        if _D4RL_NAME.fullmatch(name) and not path.exists():
            raise InputError(
                f"{name} is a name from D4RL, which is no longer maintained: give its .hdf5 file, "
                "or the id of Minari's version, such as D4RL/antmaze/umaze-v1"
            )
    else:
        raise InputError(f"{name}: no such file or folder, nor a Minari id or an OGBench name")
    if not is_whole(path):
        fault = f"is truncated or damaged in {path}" if path.exists() else "is no file"
        try:
            with redirect_stdout(sys.stderr):  # both libraries print their progress
                download(name, path)
        except Exception as error:  # each HTTP client has errors of its own
            cause = str(error) or type(error).__name__
            raise InputError(f"{name} {fault}, and could not be downloaded: {cause}") from None
        if not is_whole(path):
            raise InputError(f"the download of {name} to {path} was cut short: try again")
    return path


def _download_ogbench(name: str, path: Path) -> None:
    if find_spec("ogbench") is None:
        raise InputError("that needs OGBench: pip install --no-deps ogbench")
    import ogbench

    path.unlink(missing_ok=True)  # OGBench keeps what it got before a connection closed
    ogbench.download_datasets([path.stem], _OGBENCH_FOLDER)


def _download_minari(name: str, path: Path) -> None:
    import minari

    minari.download_dataset(name, force_download=path.exists())


def _is_whole_minari(path: Path) -> bool:
    import h5py

    try:
        metadata = json.loads((path / "data/metadata.json").read_bytes())
        if metadata["data_format"] != "hdf5":  # the other formats have a folder for each episode
            episodes = range(metadata["total_episodes"])
            return all(any((path / "data" / str(each)).glob("part-*")) for each in episodes)
        h5py.File(path / "data/main_data.hdf5").close()  # its header records its length
    except OSError, ValueError, LookupError, TypeError:
        return False
    return True
