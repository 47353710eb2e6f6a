"""Measures the headline figures: the quickstart from nothing, then the reference environment.

    .venv/bin/python scripts/reproduce.py

It adds each seed to docs/results/umaze.json as it finishes, and skips those that are there.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
REFERENCE_SEED = 1_000_000


def timed(command):
    """The command's wall-clock seconds, and its peak resident memory in GB (on Linux)."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return round(time.perf_counter() - start), round(usage.ru_maxrss * 1024 / 1e9, 2)


def measure(seed, folder):
    if folder.exists():
        sys.exit(f"{folder} exists, so the time would not be from nothing: move it away")
    seconds, memory = timed([ROOT / "scripts/quickstart", "--seed", str(seed), "--out", folder])
    command = [sys.executable, "-m", "mirage_tl", "eval", folder, "--backend", "gymnasium"]
    command += ["--episodes", "64"]
    reference = subprocess.check_output(
        [*command, "--seed", str(REFERENCE_SEED * (seed + 1)), "--json"]
    )
    return {
        "wall_seconds": seconds,
        "peak_gb": memory,
        "metrics": json.loads((folder / "metrics.json").read_text()),
        "gymnasium": json.loads(reference),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=ROOT / "docs/results/umaze.json")
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for seed in options.seeds:
        if str(seed) not in results:
            results[str(seed)] = measure(seed, ROOT / f"lightning_logs/reproduce-seed{seed}")
            options.results.write_text(json.dumps(results, indent=2) + "\n")
