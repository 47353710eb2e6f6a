"""Times each stage through its public interface, beside its peers, with peak memory. Linux only.

    .venv/bin/pip install --constraint constraints.txt --editable '.[benchmark]'
    .venv/bin/python scripts/benchmark.py docs/results/speed.json [SECTION ...] [--device cuda]

The sections that are named, or else all, replace their own entries in the file.
"""

import argparse
import json
import logging
import warnings
from pathlib import Path

import mirage_tl  # noqa: F401  # before torch, as in the command, so that it sets up OpenMP

# isort: split
from benchmarks import graphs, latency, measure, models, ppo, stepping

SECTIONS = {
    "stepping": stepping.stepping,
    "ppo": ppo.training,
    "models": models.training,
    "kmeans": graphs.clustering,
    "routes": graphs.routes,
    "latency": latency.latencies,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}: choose from {', '.join(SECTIONS)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    file, device = arguments.file, arguments.device
    results = json.loads(file.read_bytes()) if file.is_file() else {}
    results["machine"] = measure.machine(device)
    for section in arguments.sections or SECTIONS:
        results[section] = {}
        for case, figures in SECTIONS[section](device):
            results[section][case] = figures
            print(section, case, json.dumps(figures), flush=True)
        file.write_text(json.dumps(results, indent=1) + "\n")
