"""A run on several processes. Each runs the whole pipeline, and only the first one writes.

With one process, all of this does nothing.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning import Fabric
from torch import Tensor, distributed

from mirage_tl.errors import MirageError

T = TypeVar("T")


def launch(flags: dict[str, Any]) -> torch.device:
    """Starts this command once more for each further device, unless a cluster has done so.

    The stages' trainers then find the processes joined. Returns this one's device.
    """
    chosen = {
        name: flags[name] for name in ("accelerator", "devices", "num_nodes") if name in flags
    }
    fabric = Fabric(strategy="ddp", **chosen)
    fabric.launch()
    return fabric.device


def number() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def on_first(job: Callable[[], T], share: bool = True) -> T:
    """The first process does the job, while the others wait for its result, or else for None.

    If it raises one of our errors, they leave quietly, so that the error is reported once.
    """
    if not distributed.is_initialized():
        return job()
    own: Any = None
    results: list[Any] = [False, None]
    try:
        if number() == 0:
            own = job()
            results = [True, own if share else None]
    except (MirageError, OSError):
        distributed.broadcast_object_list(results)
        raise
    distributed.broadcast_object_list(results)
    if not results[0]:
        raise SystemExit(0)
    return results[1] if share else own


def summed(values: Tensor) -> Tensor:
    """Over all processes."""
    if distributed.is_initialized():
        distributed.all_reduce(values := values.clone())
    return values
