"""Runs that release 0.5.0 and earlier stored: unfinished ones, and their configs."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.models.ppo import PPO
from mirage_tl.runs import training
from mirage_tl.runs.config import load_config
from mirage_tl.runs.run import Run

STORED = Path(__file__).parent / "stored" / "format-1"


def unfinished(name, *removed, **changes):
    """The stored run as it was before its policy was trained."""
    folder = Path(shutil.copytree(STORED, name))
    for file in ("policy.pt", "feedback.pt", "metrics.json", *removed):
        (folder / file).unlink()
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for section, settings in changes.items():
        old = config.pop(section)
        config |= {} if settings is None else {section: old | settings}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def resume(folder):
    return main(["run", str(folder / "config.yaml"), "--out", str(folder)])


def fingerprints(folder):
    run = Run.open(folder)
    return {stage: run.artifact(stage).fingerprint for stage in filter(run.has, run.stages)}


def check_it_finishes_with_what_it_had(folder):
    before = fingerprints(folder)
    assert resume(folder) == 0
    assert fingerprints(folder).items() > before.items()
    assert not (folder / "earlier").exists()
    assert Run.open(folder).metrics()["episodes"] == 4
    assert mirage_tl.load(folder).act([0.5] * 29, [1, 1]).shape == (8,)


def test_a_run_goes_on_from_its_stages_and_its_checkpoint(monkeypatch):
    seen, step = [], PPO.training_step

    def interrupted_once(self, batch):
        seen.append(self.batches_done)
        if len(seen) == 3:
            raise OSError("interrupted")
        step(self, batch)

    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", -math.inf)
    monkeypatch.setattr(PPO, "training_step", interrupted_once)
    donor, folder = (unfinished(name, policy={"novelty_bonus": 0.1}) for name in ("a", "b"))
    assert resume(donor) == 1
    checkpoint = torch.load(donor / "checkpoints" / "policy.ckpt")
    weights = checkpoint["state_dict"].items()
    checkpoint["state_dict"] = {name.removeprefix("additions."): each for name, each in weights}
    del checkpoint["key"], checkpoint["inputs"]  # as format 1 had it
    (folder / "checkpoints").mkdir()
    torch.save(checkpoint, folder / "checkpoints" / "policy.ckpt")

    check_it_finishes_with_what_it_had(folder)
    assert seen == [0, 1, 2, 2, 3]


def test_a_run_from_before_bridging_goes_on_with_the_papers_method():
    later = dict.fromkeys(("damage", "strides", "bridging", "feedback"))
    folder = unfinished("run", "strides.pt", "imagination.pt", **later)
    check_it_finishes_with_what_it_had(folder)
    run = Run.open(folder)
    assert (run.config["bridging"]["method"], run.has("strides")) == ("paper", False)


def test_a_stage_whose_setting_was_edited_is_made_again():
    folder = unfinished("run", forward={"steps": 3})
    before = fingerprints(folder)
    assert resume(folder) == 0
    kept = {stage for stage, each in fingerprints(folder).items() if before.get(stage) == each}
    assert {"encoder", "graph"} <= kept
    assert "forward" not in kept


@pytest.mark.parametrize("change", ["env.maze=ogbench-giant", "env.robot=point"])
def test_a_config_in_another_task_derives_its_values_again(change):
    derived = {"graph": {"nodes": 400}, "collect": {"num_envs": 256}, "strides": {"steps": 600}}
    config = load_config(unfinished("run", **derived) / "config.yaml", [change])
    old, preset = Run(Path(), config), Run(Path(), load_config("umaze", [change]))
    names = ["task_robot", "task_wall_thickness", "graph_nodes", "graph_clearance", "strides_steps"]
    names += ["collect_num_envs", "strides_length", "planner_lookahead", "policy_progress_reward"]
    assert list(map(old.get, names)) == list(map(preset.get, names))
    assert (old.get("collect_steps"), old.get("policy_num_envs")) == (12, 8)  # these were chosen
