"""Clocks, peak memory and interleaved rounds."""

import ctypes
import gc
import re
import statistics
import time
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import torch
from lightning import Callback, Trainer

from mirage_tl.runs.training import TRAINER_DEFAULTS


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(job):
    start = now()
    job()
    return now() - start


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _with_memory(contender):
    """Its figures, with the most that it added to this process and to torch's GPU memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    before, before_on_gpu = _megabytes("VmRSS"), torch.cuda.memory_allocated()
    figures = contender() | {"peak_mb": _megabytes("VmHWM") - before}
    if on_gpu:
        figures["peak_gpu_mb"] = (torch.cuda.max_memory_allocated() - before_on_gpu) / 2**20
    return figures


def side_by_side(contenders, rounds=3):
    """The medians of the figures that each contender returns, as they take turns."""
    seen = {name: defaultdict(list) for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            for key, value in _with_memory(contender).items():
                seen[name][key].append(value)
    return {
        name: {key: float(f"{statistics.median(values):.4g}") for key, values in figures.items()}
        for name, figures in seen.items()
    }


class _Lap(Callback):
    def __init__(self, warm_up):
        self.warm_up = warm_up

    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        if number + 1 == self.warm_up:
            self.start = now()
        if trainer.is_last_batch:
            self.rate = (number + 1 - self.warm_up) / (now() - self.start)


def batches_per_second(module, data, device, folder, warm_up, precision="32"):
    """Under Lightning, logging to TensorBoard as a run does, once `warm_up` batches are done."""
    lap = _Lap(warm_up)
    flags = TRAINER_DEFAULTS | {"accelerator": device, "limit_val_batches": 0}
    flags |= {"log_every_n_steps": module.log_every, "precision": precision}
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False}
    Trainer(**flags, **quiet, default_root_dir=folder, callbacks=[lap]).fit(module, data)
    return lap.rate


def machine(device):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {"cpu": processor and processor[1], "threads": torch.get_num_threads()}
    if device == "cuda":
        found["gpu"] = torch.cuda.get_device_name()
    return found | {name: version(name) for name in ("mirage-tl", "torch", "mujoco", "warp-lang")}
