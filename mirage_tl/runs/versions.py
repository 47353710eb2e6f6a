"""The code's version, as a stage's key takes it: the package's source, a user's, and libraries."""

import inspect
import json
import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mirage_tl.files import digest, file_digest
from mirage_tl.parts.classes import import_class
from mirage_tl.parts.values import flattened
from mirage_tl.runs.artifacts import FORMAT_VERSION

PACKAGE = Path(__file__).parent.parent

_LIBRARIES = ("mirage-tl", "torch", "lightning", "torchrl", "mujoco", "mujoco-warp", "gymnasium")
_LEARNS_NOTHING = ("cli", "evaluation")  # so editing these trains nothing again
_KEPT_BY_VERSION = ("mirage_tl", "torch", "lightning", "torchrl", "builtins", "abc", "typing")


def versions() -> str:
    """The text of a run's `versions.json`."""
    found = {name: version(name) for name in _LIBRARIES}
    found |= {"python": platform.python_version(), "format": str(FORMAT_VERSION)}
    return json.dumps(found, indent=2) + "\n"


@cache
def package_version() -> str:
    files = (
        each for each in sorted(PACKAGE.rglob("*.py")) if each.parent.name not in _LEARNS_NOTHING
    )
    return digest([*map(version, _LIBRARIES), *map(file_digest, files)])


def code_version(description: Any) -> list[Any]:
    """The package's version, and the source of each class that is described, and of its bases."""
    if isinstance(description, list):
        return list(map(code_version, description))
    if not isinstance(description, dict):
        return []
    lists = [each for each in flattened(description).values() if isinstance(each, list)]
    paths = [path for key, path in flattened(description).items() if key.endswith("class_path")]
    classes = [base for path in paths for base in import_class(path, object).__mro__]
    own = [each for each in classes if each.__module__.split(".")[0] not in _KEPT_BY_VERSION]
    return [package_version(), *map(_source, own), *filter(any, code_version(lists))]


def _source(cls: type) -> str:
    try:
        return file_digest(Path(inspect.getfile(cls)))
    except OSError, TypeError:  # a notebook's class has no file
        codes = [each.__code__ for each in vars(cls).values() if inspect.isfunction(each)]
        constants = [[c for c in each.co_consts if not inspect.iscode(c)] for each in codes]
        return digest([[each.co_code.hex(), each.co_names] for each in codes] + [repr(constants)])
