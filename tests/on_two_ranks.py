"""Runs the commands in a JSON file, and records what each rank saw and learned.

The first `run` starts this script again for the second rank.
"""

import json
import sys
from pathlib import Path

from mirage_tl import practice, ranks
from mirage_tl.artifacts import fingerprint
from mirage_tl.cli import main
from mirage_tl.models.base import StageModule

record = {}


def entry(name):
    return record.setdefault(folder, {}).setdefault(name, {})


def note_batch(module, outputs, batch, number):
    entry(module.stage).setdefault("batch", fingerprint(batch.flatten_keys().to_dict()))


def note_weights(module):
    entry(module.stage)["weights"] = fingerprint(module.state_dict())


def note_counts(graph, attempts, *rest, revised=practice.revised):
    entry("counts").update(pooled=attempts.tolist(), own=own[-2].tolist())
    return revised(graph, attempts, *rest)


def note_own(values, summed=ranks.summed):
    own.append(values.clone())
    return summed(values)


own = []
StageModule.on_train_batch_end, StageModule.on_train_end = note_batch, note_weights
practice.revised, ranks.summed = note_counts, note_own
try:
    for folder, command in json.loads(Path(sys.argv[1]).read_text()).items():  # noqa: B007
        if status := main(command):
            sys.exit(status)
finally:
    Path(f"rank{ranks.number()}.json").write_text(json.dumps(record))
