"""Kills the smoke run at random moments, runs the same command again, and checks what it leaves.

    .venv/bin/python scripts/kills.py docs/results/kills.json [key=value ...]

Each trial must end with the steps of a run that was left alone, and with files that all load.
"""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from mirage_tl.runs.config import STAGES
from mirage_tl.runs.run import Run

TRIALS = 20
SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT


def started(folder):
    """The smoke run, once it has made its folder: before that, there is nothing to lose."""
    command = [sys.executable, "-m", "mirage_tl", "run", "smoke", "--out", folder]
    process = subprocess.Popen(
        [*command, "trainer.enable_progress_bar=false", *sys.argv[2:]],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `&` would ignore it
    )
    while not folder.exists() and process.poll() is None:
        time.sleep(0.01)
    return process


def contents(folder):
    """What every finished run must agree on, and the fingerprints. Damage raises an error."""
    run = Run.open(folder)
    artifacts = {stage: run.artifact(stage) for stage in STAGES if run.has(stage)}
    Image.open(folder / "routes.png").load()
    assert (folder / "report.html").read_text().rstrip().endswith("</html>")
    files = sorted(p.name for p in folder.rglob("*") if p.is_file() and "logs" not in p.parts)
    steps = {stage: artifact.env_steps for stage, artifact in artifacts.items()}
    fingerprints = [artifact.fingerprint for artifact in artifacts.values()]
    return (files, steps, run.metrics()["env_steps"]), fingerprints


def trial(folder, delay, kind, expected, fingerprints):
    process = started(folder)
    time.sleep(delay)
    process.send_signal(kind)
    if not (status := process.wait()):
        return None  # it had finished
    stages = [stage for stage in STAGES if (folder / f"{stage}.pt").is_file()]
    resumed = started(folder).wait()
    found = contents(folder) if resumed == 0 else (None, None)
    return {
        "signal": kind.name,
        "seconds": round(delay, 1),
        "status": status,
        "last_stage_saved": stages[-1] if stages else None,
        "whole": found[0] == expected,
        "same_weights": found[1] == fingerprints,
    }


if __name__ == "__main__":
    moments, trials = random.Random(0), []
    with TemporaryDirectory() as scratch:
        process, start = started(alone := Path(scratch, "alone")), time.monotonic()
        process.wait()
        length, reference = time.monotonic() - start, contents(alone)
        while len(trials) < TRIALS:
            delay, kind = moments.uniform(0, length), SIGNALS[len(trials) % len(SIGNALS)]
            if result := trial(Path(scratch, str(delay)), delay, kind, *reference):
                trials.append(result)
                print(result, flush=True)
    Path(sys.argv[1]).write_text(json.dumps(trials, indent=1) + "\n")
    sys.exit(not all(each["whole"] for each in trials))
