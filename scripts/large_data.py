"""Prints the processor time and peak memory of `mirage-tl graph` on 0.5M and 5M transitions.

The data is synthetic: random walks with an ant's widths, in an open square of 24 m.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

STEPS = 500


def write_walks(path: Path, transitions: int) -> None:
    random, episodes = np.random.default_rng(0), transitions // STEPS
    heading = random.normal(0, 0.2, (episodes, STEPS + 1)).cumsum(1) + 7 * random.random(
        (episodes, 1)
    )
    steps = 0.1 * np.stack([np.cos(heading), np.sin(heading)], axis=-1)
    walks = steps.cumsum(1) + 48 * random.random((episodes, 1, 2))
    states = random.standard_normal((heading.size, 29), dtype=np.float32)
    states[:, :2] = np.abs(walks % 48 - 24).reshape(-1, 2)  # reflected at the sides
    actions = random.random((heading.size, 8), dtype=np.float32)
    ends = np.arange(heading.size) % (STEPS + 1) == STEPS
    np.savez(path, observations=states, actions=actions, terminals=ends)


def main() -> None:
    for transitions in (500_000, 5_000_000):
        with TemporaryDirectory() as scratch:
            write_walks(data := Path(scratch, "walks.npz"), transitions)
            command = ["graph", "--data", str(data), "--out", f"{scratch}/run"]
            command += ["trainer.enable_progress_bar=false", *sys.argv[1:]]
            process = subprocess.Popen([sys.executable, "-m", "mirage_tl", *command])
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the run failed")
        seconds, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
        print(f"{transitions} transitions: {seconds:.0f} s, {gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
