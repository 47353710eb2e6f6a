"""Runs the commands in a JSON file, and records what each rank saw and learned.

The first `run` starts this script again for the second rank.
"""

import json
import signal
import sys
from pathlib import Path

import torch

from mirage_tl.cli import main
from mirage_tl.models.base import Model
from mirage_tl.runs import planning, ranks
from mirage_tl.runs.artifacts import fingerprint

record = {}


def entry(name):
    return record.setdefault(folder, {}).setdefault(name, {})


def note_batch(module, batch, number):
    entry(module.stage).setdefault("batch", fingerprint(batch.flatten_keys().to_dict()))
    if folder == "stopped" and number == 2 and ranks.number() == 0:
        signal.raise_signal(signal.SIGTERM)


def note_weights(module):
    entry(module.stage)["weights"] = fingerprint(module.state_dict())


def note_counts(graph, attempts, *rest, revised=planning.revised):
    entry("counts").update(pooled=attempts.tolist(), own=own[-2].tolist())
    return revised(graph, attempts, *rest)


def note_own(values, summed=ranks.summed):
    own.append(values.clone())
    return summed(values)


def patience():
    """The seconds after which a process that waits for another gives up."""
    backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    return backend.options._timeout.total_seconds()


own = []
Model.on_train_batch_start, Model.on_train_end = note_batch, note_weights
planning.revised, ranks.summed = note_counts, note_own
try:
    for folder, command in json.loads(Path(sys.argv[1]).read_text()).items():  # noqa: B007
        try:
            entry("end")["status"] = main(command)
        except SystemExit as stop:
            entry("end")["status"] = stop.code
        entry("end")["patience"] = patience()
finally:
    Path(f"rank{ranks.number()}.json").write_text(json.dumps(record))
