"""Sharing work among the cores, for environments that step one at a time in Python."""

import gc
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_jobs: list[Callable[[Any], Any]] = []  # forked processes find theirs here


def in_processes[Item, Result](
    job: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """`map`, on Linux in as many forked processes as torch has threads. The job may use no GPU."""
    workers = min(torch.get_num_threads(), len(items))
    if workers < 2 or sys.platform != "linux":
        yield from map(job, items)
        return
    gc.collect()  # a forked process would abort on freeing what is left on a GPU
    _jobs.append(job)
    try:
        with multiprocessing.get_context("fork").Pool(workers, torch.set_num_threads, (1,)) as pool:
            yield from pool.imap(_do_job, items)
    finally:
        _jobs.pop()


def _do_job(item: Any) -> Any:
    return _jobs[-1](item)
