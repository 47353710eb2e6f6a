"""Measures the offline-events recipe on OGBench's manipulation tasks, with its controls.

    .venv/bin/python -m scripts.offline_events [ROW...]

A row is a preset, or a control such as cube-triple-play:observed. Seed 0 collects the data, which
the other seeds share. Each run is added to docs/results/offline-events.json as it finishes, and
those that are there are skipped. Run it from the repository's root.
"""

import argparse
from pathlib import Path

from scripts.measuring import fill, measured_run

TASKS = [f"puzzle-{size}" for size in ("3x3", "4x4", "4x5", "4x6")]
TASKS += ["cube-single", "cube-double", "cube-triple", "scene"]
CONTROLLED = ("puzzle-4x5", "puzzle-4x6", "cube-triple")
ROWS = [f"{task}-play" for task in TASKS]
ROWS += [f"{task}-play:{source}" for task in CONTROLLED for source in ("observed", "greedy")]


def folder(row, seed):
    return Path(f"lightning_logs/offline-events-{row.replace(':', '-')}-seed{seed}")


def measure(row, seed):
    name, _, source = row.partition(":")
    arguments = [name, "--data", folder(name, 0)] if seed else [name]
    if source:  # the same models and policy
        arguments = [folder(name, seed), f"planner.source={source}", "evaluation.episodes=25"]
    return measured_run(arguments, seed, folder(row, seed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=Path("docs/results/offline-events.json"))
    options = parser.parse_args()
    fill(options.results, options.rows, options.seeds, measure)
