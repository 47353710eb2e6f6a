"""`fit` and `validate` as ordinary Lightning, and the pipeline on top of what they leave."""

import json
import sys
from pathlib import Path

import pytest
import torch

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.models.encoder import Encoder
from mirage_tl.runs import training
from mirage_tl.runs.config import CONFIGS
from mirage_tl.runs.run import Run

SHORT = {
    "encoder": ["--model.steps=4", "--model.batch_size=16"],
    "forward": ["--model.steps=4", "--model.batch_size=16"],
    "policy": ["--model.steps=512", "--model.num_envs=8", "--model.batch_size=64"],
}
SUBCLASS = """
from mirage_tl.models.encoder import Encoder

class Mirrored(Encoder):
    def forward(self, state, masked):
        return -super().forward(state, masked)
"""


def command(stage, data, *arguments, name="fit"):
    quiet = ["--trainer.enable_progress_bar=false", "--trainer.limit_val_batches=0"]
    config = ["--config", str(CONFIGS / f"{stage}.yaml"), "--data.path", str(data)]
    return [name, *config, *quiet, *SHORT.get(stage, []), *arguments]


def fitted(stage, data, *arguments):
    """The run folder that `fit` leaves."""
    before = set(Path().glob("lightning_logs/**/run"))
    assert main(command(stage, data, *arguments)) == 0
    (folder,) = set(Path().glob("lightning_logs/**/run")) - before
    return folder


def checkpoint(folder):
    (path,) = folder.parent.glob("checkpoints/epoch*")
    return torch.load(path, weights_only=True)


def fingerprint(folder, stage):
    return Run.open(folder).artifact(stage).fingerprint


@pytest.mark.parametrize("stage", ["encoder", "policy"])
def test_a_users_optimiser_rate_and_scheduler_are_kept(stage, tiny_run):
    own = ["--optimizer=SGD", "--optimizer.lr=0.016", "--optimizer.momentum=0.5"]
    folder = fitted(stage, tiny_run, *own)
    (state,) = checkpoint(folder)["optimizer_states"]
    assert (state["param_groups"][0]["lr"], state["param_groups"][0]["momentum"]) == (0.016, 0.5)
    assert state["state"]

    halving = ["--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"]
    stored = checkpoint(fitted(stage, tiny_run, *own, *halving))
    steps = stored["lr_schedulers"][0]["last_epoch"]
    assert steps > 0
    assert stored["optimizer_states"][0]["param_groups"][0]["lr"] == 0.016 / 2**steps


def test_a_subclass_is_rebuilt_as_itself_and_needs_trust(tiny_run, capsys, monkeypatch):
    Path("mirrored.py").write_text(SUBCLASS)
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder = str(fitted("encoder", tiny_run, "--model=mirrored.Mirrored"))
    before = fingerprint(folder, "encoder")
    for refused in (["run", folder], ["graph", folder], command("forward", folder)):
        assert main(refused) == 2
        assert "mirrored.Mirrored" in capsys.readouterr().err
    assert main(["run", folder, "--trust"]) == 0
    assert fingerprint(folder, "encoder") == before
    assert main(["eval", folder, "--episodes=2"]) == 2
    assert type(mirage_tl.load(folder, trust=True).planner.encoder).__name__ == "Mirrored"
    both = ["report", folder, str(tiny_run), "--episodes=2", "--trust", "--out=both.html"]
    assert main(both) == 0
    assert "<td>encoder.class_path</td><td>mirrored.Mirrored" in Path("both.html").read_text()


def test_the_pipeline_goes_on_stage_by_stage_from_a_fitted_encoder(tiny_run, capsys):
    first = fitted("encoder", tiny_run, "--model.latent_size=6", "--optimizer=AdamW")
    encoder = fingerprint(first, "encoder")
    assert main(["run", str(first), "--until=graph", "--trainer.accelerator=cpu"]) == 0
    second = fitted("forward", first)
    forward = fingerprint(second, "forward")
    assert main(["graph", str(second), "--out=other", "graph.nodes=50"]) == 0
    assert Run.open("other").get("graph").num_nodes <= 50
    assert main(["graph", str(second / "config.yaml"), "--out", str(second)]) == 0
    third = fitted("policy", second)
    policy = fingerprint(third, "policy")
    assert main(["run", str(third)]) == 0
    for folder in (first, second, "other", third):
        assert fingerprint(folder, "encoder") == encoder
        assert not Path(folder, "earlier").exists()
    assert fingerprint("other", "forward") == fingerprint(third, "forward") == forward
    assert fingerprint(third, "policy") == policy
    capsys.readouterr()
    assert main(["eval", str(third), "--episodes=4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() <= Run.open(third).metrics().items()


def test_an_encoder_that_was_fitted_on_a_dataset_serves_an_offline_agent(tiny_run):
    folder = fitted("encoder", tiny_run / "trajectories.pt", "--maze=umaze")
    encoder, small = fingerprint(folder, "encoder"), ["forward", "inverse", "strides"]
    assert main(["graph", str(folder), "graph.nodes=50", *(f"{s}.steps=2" for s in small)]) == 0
    agent = fitted("offline-policy", folder, "--model.steps=2")
    assert fingerprint(agent, "encoder") == encoder
    assert mirage_tl.load(agent).specs.action == 8


def test_validate_says_how_to_train_a_stage_that_the_run_did_not_need(run_copy, capsys):
    (run_copy / "inverse.pt").unlink(missing_ok=True)
    validate = command("inverse", "copy", "--trainer.limit_val_batches=1", name="validate")
    assert main(validate) == 2
    assert main(capsys.readouterr().err.split("To train it: mirage-tl ")[1].split()) == 0
    assert main(validate) == 0
    assert "val/loss" in capsys.readouterr().out


def test_a_policy_is_fitted_on_the_graph_that_execution_feedback_left(run_copy):
    run = Run.open(run_copy)
    revised = run.artifact("imagination")
    revised.kind, revised.tensors["edge_weight"] = "feedback", revised.tensors["edge_weight"] + 1
    revised.save(run.file("feedback"))
    graph = mirage_tl.load_graph(fitted("policy", run_copy))
    assert torch.equal(graph.edge_weight, revised.tensors["edge_weight"])


def test_lengths_follow_the_runs_robot_as_they_do_in_the_preset():
    point = ["env.robot=point", "explorer.steps=0", "collect.num_envs=24", "collect.steps=20"]
    source = mirage_tl.run("smoke", *point, out="point", until="trajectories")
    expected = Run.open(source).part("encoder").wavelength
    assert Run.open(fitted("encoder", source)).get("encoder").wavelength == expected != 6


def test_last_is_the_newest_checkpoint_of_the_same_module(tiny_run):
    fitted("encoder", tiny_run, "--model.backbone=null")
    fitted("forward", tiny_run)
    resumed = fitted("encoder", tiny_run, "--ckpt_path=last", "--trainer.max_epochs=2")
    assert checkpoint(resumed)["global_step"] == 8


def test_null_unsets_a_setting_of_a_config_file(tiny_run):
    Path("from.yaml").write_text("model: {init_args: {start_from: umaze}}")
    short = ["--model.steps=128", "--model.num_envs=8", "--model.batch_size=64"]
    folder = fitted(
        "explorer", tiny_run, "--config=from.yaml", "--model.start_from", "null", *short
    )
    assert Run.open(folder).config["explorer"]["start_from"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"], "needs an --optimizer"),
        (["--ckpt_path=last"], "last is not a checkpoint of the encoder"),
        (["--maze=medium"], "is a run"),
    ],
)
def test_bad_input_to_fit_is_named(arguments, message, tiny_run, capsys):
    assert main(command("encoder", tiny_run, *arguments)) == 2
    assert message in capsys.readouterr().err


def test_a_resumed_stage_does_not_replay_its_batches(run_copy, monkeypatch):
    seen, step = [], Encoder.training_step

    def interrupted_once(self, batch):
        seen.append(float(batch["state"].sum()))
        if len(seen) == 4:
            raise OSError("interrupted")
        return step(self, batch)

    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Encoder, "training_step", interrupted_once)
    again = ["run", "copy", "--until=encoder", "encoder.steps=6"]
    assert (main(again), main(again)) == (1, 0)
    assert len(set(seen)) == len(seen) == 7


def test_under_slurm_a_fit_takes_no_checkpoint_of_another(tiny_run, monkeypatch):
    for name, value in {"NTASKS": "1", "JOB_ID": "7", "JOB_NAME": "mine"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    Path("hpc_ckpt_1.ckpt").write_text("another job's")
    first = fitted("encoder", tiny_run)
    (own,) = first.parent.glob("checkpoints/epoch*")
    own.rename(first.parents[2] / "hpc_ckpt_1.ckpt")  # where a requeue leaves it
    other = fitted("encoder", tiny_run, "--seed_everything=1")
    assert fingerprint(other, "encoder") != fingerprint(first, "encoder")
    monkeypatch.setattr(Encoder, "losses", lambda *_: pytest.fail("it was done before the requeue"))
    assert main(command("encoder", tiny_run)) == 0
