"""`run` on two CPU processes. They start once, for all of these tests."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mirage_tl.cli import main
from mirage_tl.runs.run import Run

pytestmark = pytest.mark.slow

TWO = ["trainer.accelerator=cpu", "trainer.devices=2", "trainer.strategy=ddp"]
OFFLINE = ["policy=mirage_tl.models.offline.OfflinePolicy", "policy.steps=3"]
L3P = ["l3p.steps=480", "l3p.num_envs=4", "l3p.episode_steps=20", "l3p.batch_size=16"]
L3P += ["l3p.landmarks=6", "l3p.extras=2", "l3p.mixture_batch=8", "trainer.limit_val_batches=0"]
# A point mass learns to reach goals in a corridor, with no planner.
LEARNS = ["run", "umaze", "env.robot=point", 'env.maze=["#####","#...#","#####"]']
LEARNS += ["planner.source=none", "policy.subgoal=none", "policy.goal=raw"]
LEARNS += ["policy.steps=30720", "policy.hidden=[32]", "policy.warm_start=false"]
LEARNS += ["policy.learning_rate=4e-3", "policy.effort_penalty=0", "policy.rollout_steps=48"]
LEARNS += ["policy.gae_lambda=0.97", "policy.noise=0.6", "policy.final_noise=0.4"]
LEARNS += ["env.episode_steps=200", "evaluation.episodes=64", "trainer.enable_progress_bar=false"]


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny_command):
    root = tmp_path_factory.mktemp("ranks")
    tiny = [*tiny_command, "env.robot=point", 'env.maze=["####","#..#","####"]', "graph.nodes=12"]
    tiny += ["env.episode_steps=40", "collect.steps=40", "collect.noise=1"]
    tiny += ["feedback.when=always", "feedback.patience=2", "feedback.steps=15"]
    commands = {
        "mirage": tiny,
        "offline": [
            *(word for word in tiny if not word.startswith("policy.")),
            "--data=mirage",
            *OFFLINE,
        ],
        "l3p": [*tiny, "method=l3p", *L3P],
        "learns": [*LEARNS, "policy.num_envs=64", "policy.batch_size=256"],
    }
    commands["stopped"] = [*tiny, "--until=encoder", "--data=mirage"]
    commands = {name: [*each, *TWO, "--out", name] for name, each in commands.items()}
    commands["refused"] = [*tiny, *TWO, "--out", "commands.json"]
    (root / "commands.json").write_text(json.dumps(commands))
    script = [sys.executable, Path(__file__).with_name("on_two_ranks.py"), "commands.json"]
    result = subprocess.run(script, cwd=root, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    ranks = [json.loads((root / f"rank{number}.json").read_text()) for number in (0, 1)]
    return SimpleNamespace(root=root, result=result, ranks=ranks)


@pytest.mark.parametrize(
    ("run", "stage"),
    [
        *(("mirage", each) for each in ("explorer", "encoder", "forward")),
        *((each, "policy") for each in ("mirage", "offline")),
        ("l3p", "l3p"),
    ],
)
def test_ranks_see_different_batches_and_end_with_equal_weights(two, run, stage):
    first, second = (rank[run][stage] for rank in two.ranks)
    assert first["batch"] != second["batch"]
    assert first["weights"] == second["weights"]


def test_edge_counts_are_pooled(two):
    first, second = (rank["mirage"]["counts"] for rank in two.ranks)
    assert first["own"] != second["own"]
    assert first["pooled"] == second["pooled"] == np.add(first["own"], second["own"]).tolist()
    assert Run.open(two.root / "mirage").graph().attempts.sum() == sum(first["pooled"])


def test_steps_count_over_both_and_only_one_rank_speaks(two):
    assert Run.open(two.root / "mirage").artifact("policy").env_steps == 512
    assert len(list((two.root / "mirage/logs/policy").glob("events*"))) == 1
    assert two.result.stdout.count("episodes,") == 4
    assert two.result.stderr.count("is a file, not a folder") == 1
    assert "Traceback" not in two.result.stderr


def test_only_the_first_rank_fails_and_the_other_waits_for_days(two):
    statuses = [{name: run["end"]["status"] for name, run in rank.items()} for rank in two.ranks]
    assert {name: status for name, status in statuses[0].items() if status} == {
        "stopped": 143,
        "refused": 2,
    }
    assert not any(statuses[1].values())
    assert two.ranks[1]["mirage"]["end"]["patience"] > 7 * 24 * 3600


def test_sigterm_to_one_rank_leaves_a_checkpoint_of_its_batch(two):
    checkpoint = torch.load(two.root / "stopped/checkpoints/encoder.ckpt", weights_only=True)
    assert checkpoint["global_step"] == 3


def test_two_ranks_learn_as_one_does_with_the_same_total_batch(two):
    alone = ["trainer.accelerator=cpu", "policy.num_envs=128", "policy.batch_size=512"]
    assert main([*LEARNS, *alone, "--out", "one"]) == 0
    one, both = (
        json.loads((folder / "metrics.json").read_text())["goals_mean"]
        for folder in (Path("one"), two.root / "learns")
    )
    assert one > 1.5
    assert both > 0.75 * one
