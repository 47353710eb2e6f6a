"""Long-horizon goal-conditioned RL by planning over a learned latent graph."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mirage_tl import transforms
    from mirage_tl.agent import Agent, load
    from mirage_tl.data.datasets import load_dataset
    from mirage_tl.envs.maze_env import make_env
    from mirage_tl.runs import load_graph

__all__ = ["Agent", "load", "load_dataset", "load_graph", "make_env", "transforms"]

# After each parallel operation, torch's OpenMP threads spin for milliseconds on the cores that
# MuJoCo's threads need next. OpenMP reads this when torch is first imported.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

_HOMES = {
    "Agent": "agent",
    "load": "agent",
    "load_dataset": "data.datasets",
    "load_graph": "runs",
    "make_env": "envs.maze_env",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line answers without waiting for torch."""
    if name == "transforms":
        return import_module("mirage_tl.transforms")
    if name in _HOMES:
        return getattr(import_module(f"mirage_tl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mirage_tl' has no attribute {name!r}")
