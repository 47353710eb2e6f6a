"""What the scripts that measure a recipe share: timing a run, and keeping its result."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

MIRAGE = [sys.executable, "-m", "mirage_tl"]


def measured_run(arguments, seed, folder):
    """The metrics, time and memory of `mirage-tl run`."""
    command = ["run", *arguments, "trainer.enable_progress_bar=false"]
    process = subprocess.Popen([*MIRAGE, *command, "--seed", str(seed), "--out", folder])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{folder} failed")
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "threads": os.environ.get("OMP_NUM_THREADS", "all"),
        "processor_seconds": round(usage.ru_utime + usage.ru_stime),
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "metrics": json.loads((folder / "metrics.json").read_text()),
    }


def fill(path, rows, seeds, measure):
    """Adds `measure(row, seed)` to a results file, for each that it lacks."""
    Path("lightning_logs").mkdir(exist_ok=True)

    def stored():
        return json.loads(path.read_text()) if path.exists() else {}

    for seed in seeds:
        for row in rows:
            if str(seed) not in stored().get(row, {}):
                result = measure(row, seed)
                with FileLock(f"lightning_logs/.{path.stem}.lock"):  # others may take other rows
                    results = stored()
                    results.setdefault(row, {})[str(seed)] = result
                    path.write_text(json.dumps(results, indent=2) + "\n")
