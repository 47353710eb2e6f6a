"""Long-horizon goal-conditioned RL by planning over a learned latent graph."""

import os
from importlib import import_module

# Not from `typing`: until `__main__` runs, `python -m` would look for that in the working folder.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mirage_tl import transforms
    from mirage_tl.agent import Agent
    from mirage_tl.runs.api import build_graph, load, load_dataset, load_graph, make_env, run

__all__ = [
    "Agent",
    "build_graph",
    "load",
    "load_dataset",
    "load_graph",
    "make_env",
    "run",
    "transforms",
]

# After each parallel operation, torch's OpenMP threads spin for milliseconds on the cores that
# MuJoCo's threads need next. OpenMP reads this when torch is first imported.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # they are about Lightning


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line answers without waiting for torch."""
    if name == "transforms":
        return import_module("mirage_tl.transforms")
    if name in __all__:
        return getattr(import_module("mirage_tl.runs.api"), name)
    raise AttributeError(f"module 'mirage_tl' has no attribute {name!r}")
