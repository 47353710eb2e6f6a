"""The file format of what a stage produces: tensors, with a record of what they were built from."""

import hashlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mirage_tl.errors import InputError
from mirage_tl.files import replacing

FORMAT_VERSION = 2


@dataclass
class Artifact:
    """A `.pt` file of a run. One of format 1 has no key, nor what follows it, until migrated."""

    kind: str
    tensors: dict[str, Tensor]
    settings: dict[str, Any]  # the description of the part that made it, with its `class_path`
    sources: dict[str, str] = field(default_factory=dict)  # kind -> fingerprint
    seconds: float = 0.0
    env_steps: int = 0
    fingerprint: str = ""
    key: str = ""  # see `Run.key`
    resolved: dict[str, Any] = field(default_factory=dict)  # what each `auto` setting became
    specs: dict[str, Any] = field(default_factory=dict)
    contents: Any = None  # hashes of the files that it read
    format: int = FORMAT_VERSION  # that of its tensors' names

    def save(self, path: Path) -> None:
        # Clones, because torch stores the whole of whatever a view points into.
        self.tensors = {
            name: value.detach().cpu().clone(memory_format=torch.contiguous_format)
            for name, value in self.tensors.items()
        }
        self.fingerprint = fingerprint(self.tensors)
        with replacing(path) as file:
            torch.save(vars(self), file)

    @classmethod
    def load(cls, path: Path, kind: str) -> Artifact:
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        stored = load_tensors(path)
        if not isinstance(stored, dict) or "format" not in stored:
            raise InputError(f"{path} is not a mirage-tl artifact")
        if (version := stored["format"]) not in (1, FORMAT_VERSION):
            raise InputError(
                f"{path} has format version {version}: this release reads 1 to {FORMAT_VERSION}"
            )
        names = set(cls.__dataclass_fields__)
        if stored.keys() not in (names, names - {"key", "resolved", "specs", "contents"}):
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
    except pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError:
        raise InputError(f"{path} is damaged, or is not a file that mirage-tl wrote") from None


def fingerprint(tensors: dict[str, Tensor]) -> str:
    hashed = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hashed.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]
