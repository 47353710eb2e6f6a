"""Writing files whole or not at all, never over a user's own, and hashing what they hold."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mirage_tl.errors import InputError

SIGNATURE = "Written by mirage-tl"
"""Each picture, film, page and table holds this near its start or its end."""
_SIGNED_BYTES = 4096


def refuse_to_overwrite(path: Path, option: str) -> None:
    """Raises `InputError` unless the path is free, or holds a file with our `SIGNATURE`.

    Args:
        path: Where a command is about to write.
        option: The one that chooses the path, such as `--out`.
    """
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            start = file.read(_SIGNED_BYTES)
            file.seek(max(0, path.stat().st_size - _SIGNED_BYTES))
            if SIGNATURE.encode() in start + file.read():
                return
    if os.path.lexists(path):
        raise InputError(f"{path} is not a file that mirage-tl wrote: choose another {option}")


def refuse_outward_links(folder: Path) -> None:
    """Raises `InputError` if reading or writing in a folder could reach outside it."""
    inside = folder.resolve()
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(inside):
                raise InputError(
                    f"{path} is a link that leaves its folder: put a copy in its place"
                )
        folders[:] = set(folders) - {"wandb"}  # it links to its own cache, and only it looks there


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is written whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # if it were a link, its target would be overwritten
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"{path} could not be written: {cause.strerror or cause}") from None
    finally:
        partial.unlink(missing_ok=True)


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, replacing(target) as file:
        shutil.copyfileobj(original, file)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_picture(path: Path, figure: Any, dpi: int) -> None:
    """Saves a Matplotlib figure as a PNG that has our `SIGNATURE`."""
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=dpi, metadata={"Software": SIGNATURE})


def digest(values: Any) -> str:
    """A short hash of plain values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """A hash of a file's contents, or of those of all the files in a folder."""
    if path.is_dir():
        return digest([file_digest(each) for each in sorted(path.iterdir())])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
