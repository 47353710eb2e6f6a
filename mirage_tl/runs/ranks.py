"""A run on several processes. Each runs the whole pipeline, and only the first one writes.

With one process, all of this does nothing.
"""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from lightning import Fabric
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, distributed

from mirage_tl.errors import MirageError

_TIMEOUT = timedelta(days=14)  # the others wait while the first collects, builds or scores


def launch(flags: dict[str, Any]) -> torch.device:
    """Starts this command once more for each further device, unless a cluster has done so.

    The stages' trainers then find the processes joined. Returns this one's device.
    """
    chosen = {
        name: flags[name] for name in ("accelerator", "devices", "num_nodes") if name in flags
    }
    fabric = Fabric(strategy=DDPStrategy(timeout=_TIMEOUT), **chosen)
    fabric.launch()
    if children := getattr(fabric.strategy.launcher, "procs", None):

        def end_all(*_: Any) -> None:
            for child in children:
                child.terminate()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGTERM, end_all)
    return fabric.device


@contextmanager
def handling(kind: int, handler: Callable[..., None]) -> Iterator[None]:
    """Handles a signal for a while. Python lets only the main thread do so."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(kind, handler)
    try:
        yield
    finally:
        signal.signal(kind, usual)


def requeuing() -> AbstractContextManager[None]:
    """Under SLURM, SIGUSR1 requeues the job, which then gets SIGTERM and later resumes its run.

    This takes the place of Lightning's handler, which is there only while a stage trains, and
    whose checkpoints do not say which run they belong to.
    """

    def requeue(*_: Any) -> None:
        if number() == 0:
            subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=False)

    return handling(signal.SIGUSR1, requeue) if SLURMEnvironment.detect() else nullcontext()


def number() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def on_first[T](job: Callable[[], T], share: bool = True) -> T:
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
    except MirageError, OSError:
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
