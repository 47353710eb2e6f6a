"""The file format of what a stage produces: tensors, with a record of what they were built from."""

import hashlib
import json
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from mirage_tl.errors import InputError

FORMAT_VERSION = 1


@dataclass
class Artifact:
    kind: str
    tensors: dict[str, Tensor]
    settings: dict[str, Any]  # the parts of the config that shaped it
    sources: dict[str, str] = field(default_factory=dict)  # kind -> fingerprint
    seconds: float = 0.0
    env_steps: int = 0
    fingerprint: str = ""

    def save(self, path: Path) -> None:
        # Clones, because torch stores the whole of whatever a view points into.
        self.tensors = {
            name: value.detach().cpu().clone(memory_format=torch.contiguous_format)
            for name, value in self.tensors.items()
        }
        self.fingerprint = fingerprint(self.tensors)
        with replacing(path) as file:
            torch.save({"format": FORMAT_VERSION, **vars(self)}, file)

    @classmethod
    def load(cls, path: Path, kind: str) -> "Artifact":
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        stored = load_tensors(path)
        if not isinstance(stored, dict) or "format" not in stored:
            raise InputError(f"{path} is not a mirage-tl artifact")
        if (version := stored.pop("format")) != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this release reads {FORMAT_VERSION}"
            )
        if stored.keys() != cls.__dataclass_fields__.keys():
            raise InputError(f"{path} is damaged: it has the fields {', '.join(stored)}")
        artifact = cls(**stored)
        if artifact.kind != kind:
            raise InputError(f"{path} holds the {artifact.kind}, not the {kind}")
        if fingerprint(artifact.tensors) != artifact.fingerprint:
            raise InputError(f"{path} is damaged: its contents do not match its fingerprint")
        return artifact


def load_tensors(path: Path) -> Any:
    """What `torch.save` wrote, if that is tensors and plain values. It runs no code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError):
        raise InputError(f"{path} is damaged, or is not a file that mirage-tl wrote") from None


def fingerprint(tensors: dict[str, Tensor]) -> str:
    hashed = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hashed.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


def digest(values: Any, length: int = 8) -> str:
    """A short hash of plain values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:length]


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is written whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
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
