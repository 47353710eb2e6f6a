"""Measures the offline-graph recipe on OGBench's mazes, with its controls.

    .venv/bin/python -m scripts.offline_graph [ROW...]

It collects each dataset once, and adds each run to docs/results/offline-graph.json as it finishes.
It skips the runs that are there. Run it from the repository's root. The row `sac-expert` uses
docs/results/sac-actor.npz: the kernel and bias of each of the three layers, in order, that give the
mean action of an ant that we trained with OGBench's main_sac.py, for 400k steps with seed 0.
"""

import argparse
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from mirage_tl.envs.benchmark import BenchmarkTask
from mirage_tl.files import file_digest
from mirage_tl.models.temporal import TemporalEncoder
from mirage_tl.runs.regenerate import Regenerate
from scripts.measuring import MIRAGE, fill, measured_run

CONTROLLED = "antmaze-giant-stitch"
DATASETS = [CONTROLLED, "antmaze-giant-navigate", "antmaze-teleport-navigate"]
DATASETS += ["antmaze-large-explore"]
DATASETS += [f"pointmaze-{m}-{k}" for m in ("giant", "teleport") for k in ("navigate", "stitch")]
CONTROLS = {
    "untrained": ["encoder.steps=1", "encoder.learning_rate=1e-12"],  # but scaled to steps
    "slow-features": [
        "encoder.class_path=scripts.offline_graph.SlowFeaturesAlone",
        "encoder.steps=0",
    ],
    "contrastive": ["encoder.spread_weight=0", "encoder.contrastive_weight=1"],
    "no-planner": ["planner.source=none"],
    "scrambled": ["env.class_path=scripts.offline_graph.Scrambled"],
}
TRANSITIONS = 1_000_000


class SlowFeaturesAlone(TemporalEncoder):
    """A linear map, with no network."""

    def encode(self, state):
        return self.scale * (self.features(state) * self.features.slowness)


def scramble(observations, rng):
    """Adds six columns of noise, rotates all 35, and scales each by 0.01 to 100."""
    fixed = np.random.default_rng(0)
    mixing = np.linalg.qr(fixed.normal(size=(35, 35)))[0] * 10 ** fixed.uniform(-2, 2, 35)
    noise = rng.normal(size=(*observations.shape[:-1], 6))
    return (np.concatenate([observations, noise], axis=-1) @ mixing).astype(np.float32)


class Scrambled(BenchmarkTask):
    def make_gymnasium(self):
        env, box = super().make_gymnasium(), spaces.Box(-np.inf, np.inf, (35,))
        return TransformObservation(
            env,
            lambda seen: {key: scramble(each, env.np_random) for key, each in seen.items()},
            spaces.Dict(observation=box, desired_goal=box),
        )


class WithSacExpert(Regenerate):
    def contents(self):
        return file_digest(Path(self.expert))

    def _ant(self):
        w0, b0, w1, b1, w2, b2 = map(torch.from_numpy, np.load(self.expert).values())
        gelu = torch.nn.GELU(approximate="tanh")

        def act(observation, direction):
            inputs = torch.from_numpy(np.hstack([observation[:, 2:], direction])).float()
            return (gelu(gelu(inputs @ w0 + b0) @ w1 + b1) @ w2 + b2).tanh().numpy()

        return act


def dataset(row, name, folder):
    if row == "sac-expert":
        if not (path := folder / f"{name}-sac.npz").exists():
            stage = WithSacExpert(dataset=name, expert="docs/results/sac-actor.npz")
            np.savez(path, **stage.arrays(0, folder))
        return path
    if not (path := folder / f"{name}.npz").exists():
        command = [*MIRAGE, "collect", name, f"collect.transitions={TRANSITIONS}", "--out", path]
        subprocess.run(command, check=True)
    if row != "scrambled":
        return path
    if not (mixed := folder / f"{name}-scrambled.npz").exists():
        arrays = dict(np.load(path))
        arrays["observations"] = scramble(arrays["observations"], np.random.default_rng(1))
        np.savez(mixed, **arrays)
    return mixed


def measure(row, seed, datasets):
    name = row if row in DATASETS else CONTROLLED
    data = dataset(row, name, datasets)
    settings = [*CONTROLS[row], "evaluation.episodes=50"] if row in CONTROLS else []
    folder = Path(f"lightning_logs/offline-graph-{row}-seed{seed}")
    result = measured_run([name, *settings, "--data", data], seed, folder)
    whose = Regenerate(dataset=name, transitions=TRANSITIONS).provenance
    result["metrics"]["data"] = (
        whose.replace("our", "OGBench's SAC") if row == "sac-expert" else whose
    )
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[*DATASETS, *CONTROLS, "sac-expert"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[5, 6, 7])
    parser.add_argument("--datasets", type=Path, default=Path("lightning_logs/datasets"))
    parser.add_argument("--results", type=Path, default=Path("docs/results/offline-graph.json"))
    options = parser.parse_args()
    fill(options.results, options.rows, options.seeds, partial(measure, datasets=options.datasets))
