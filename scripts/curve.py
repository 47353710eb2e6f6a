"""Prints a run's metrics with its actor's validation scores, by minutes since the run began.

    .venv/bin/python scripts/curve.py RUN

The minutes come from the logs' clock, so they count any pause or interruption too.
"""

import json
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mirage_tl.runs.run import Run

if __name__ == "__main__":
    run = Run.open(sys.argv[1])
    began = (run.folder / "config.yaml").stat().st_mtime
    logs = EventAccumulator(str(run.logs(run.actor)), {"scalars": 0}).Reload()
    tags = [tag for tag in logs.Tags()["scalars"] if tag.startswith("val/") and tag != "val/loss"]
    curve = [
        {"minutes": round((events[0].wall_time - began) / 60, 1)}
        | {tag[4:]: round(event.value, 4) for tag, event in zip(tags, events, strict=True)}
        for events in zip(*map(logs.Scalars, tags), strict=True)
    ]
    print(json.dumps({"metrics": run.metrics(), "validation": curve}, indent=2))
