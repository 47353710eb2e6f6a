import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.models.ppo import PPO, Explorer
from mirage_tl.runs import training
from mirage_tl.runs.config import STAGES
from mirage_tl.runs.pipeline import current_metrics
from mirage_tl.runs.run import Run

CONFIGS = Path(__file__).parent.parent / "configs"
QUIET = "--trainer.enable_progress_bar=false"


def contents(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def fingerprints(folder):
    run = Run.open(folder)
    return {stage: run.artifact(stage).fingerprint for stage in filter(run.has, STAGES)}


def logged(folder, name):
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


@pytest.mark.slow
def test_the_smoke_preset_runs_every_stage():
    command = [sys.executable, "-m", "mirage_tl", "run", "smoke"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "goals an episode" in result.stdout
    assert "Warning" not in result.stderr.replace("DeprecationWarning: TorchRL support for", "")
    (folder,) = Path("lightning_logs").glob("smoke-*")
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics.keys() >= {"goals_mean", "goals_std", "any_goal", "success", "seconds"}
    assert (metrics["episodes"], metrics["env_steps"]) == (16, 2 * 32768 + 64 * 100 + 16 * 2 * 50)
    assert list(metrics["stage_seconds"]) == [*fingerprints(folder), "evaluation"]
    assert (folder / "routes.png").read_bytes().startswith(b"\x89PNG")
    assert "goals in 1000 training steps" in (folder / "report.html").read_text()
    for stage in ("encoder", "forward"):
        losses = logged(folder / "logs" / stage, "val/loss")
        assert losses[-1] < losses[0]
    assert logged(folder / "logs/encoder", "val/probe_r2_position")[-1] > 0.9
    assert logged(folder / "logs/policy", "train/env_steps") == [10240, 20480, 30720]


def test_help_does_not_import_torch():
    code = "import sys, mirage_tl.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats a run exactly")
def test_a_seed_fixes_the_result(tiny_run, tiny_command):
    assert main([*tiny_command, "--out", "same"]) == 0
    assert main([*tiny_command, "--out", "other", "--seed", "1"]) == 0
    assert fingerprints("same") == fingerprints(tiny_run)
    assert not set(fingerprints("other").values()) & set(fingerprints(tiny_run).values())


@pytest.mark.slow
def test_a_run_in_mixed_precision_finishes_with_nearly_the_same_explorer(tiny_run, tiny_command):
    assert main([*tiny_command, "--trainer.precision", "bf16-mixed", "--out", "mixed"]) == 0
    exact, mixed = (Run.open(run).get("explorer").state_dict() for run in (tiny_run, "mixed"))
    name = "mean.layers.0.weight"
    assert mixed[name].dtype == torch.float32
    assert 0 < (mixed[name] - exact[name]).norm() < 0.2 * exact[name].norm()


def test_the_papers_variants_run_on_another_runs_data(tiny_run, tiny_command):
    variants = ["graph.latents=full", "--graph.directed", "true", "--graph.weights=unit"]
    variants += ["inverse.source=trajectories", "planner.mode=threshold", "planner.bridge=forward"]
    variants += ["imagination.inverse=false", "imagination.forward=false"]
    assert main([*tiny_command, *variants, "--data", str(tiny_run), "--out", "variant"]) == 0
    assert not Path("variant/explorer.pt").exists()
    assert not mirage_tl.load_graph("variant").masked
    assert not Path("variant/inverse.pt").exists()


def test_a_finished_run_is_left_as_it_is(run_copy, tiny_command):
    before = contents(run_copy)
    assert main([*tiny_command, "--out", str(run_copy)]) == 0
    assert contents(run_copy) == before


def test_an_interrupted_stage_goes_on_from_its_checkpoint(tiny_command, monkeypatch):
    seen, step = [], PPO.training_step

    def interrupted_once(self, batch):
        if self.stage == "policy":
            seen.append((self.batches_done, self.normaliser.moments[0, 0].item()))
            if len(seen) == 3:
                raise OSError("interrupted")
        step(self, batch)

    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(PPO, "training_step", interrupted_once)
    assert main([*tiny_command, "--out", "run"]) == 1
    encoder = contents("run")[Path("run/encoder.pt")]
    assert main([*tiny_command, "--out", "run"]) == 0
    assert seen == [(done, 256 + 128 * done) for done in (0, 1, 2, 2, 3)]
    assert contents("run")[Path("run/encoder.pt")] == encoder
    assert Run.open("run").artifact("policy").env_steps == 512


@pytest.mark.parametrize("command", ["run", "fit"])
@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_training_gives_the_shells_status(kind, command, tiny_command, monkeypatch):
    monkeypatch.setattr(Explorer, "training_step", lambda *_: signal.raise_signal(kind))
    fit = lightning("fit", "explorer", "smoke", "--model.num_envs=128")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit) as stop:
            sys.exit(main(tiny_command if command == "run" else fit))
    finally:
        signal.signal(signal.SIGINT, usual)  # Lightning leaves it ignored
    assert stop.value.code == 128 + kind


def test_other_files_are_never_overwritten(run_copy, tiny_command, capsys):
    Path("notes").mkdir()
    Path("notes/metrics.json").write_text("mine")
    before = contents(".")
    assert main([*tiny_command, "--out", "notes"]) == 2
    assert "not empty" in capsys.readouterr().err
    assert main([*tiny_command, "--out", "copy", "--data", "copy"]) == 2
    assert "which it would replace" in capsys.readouterr().err
    assert main([*tiny_command, "--out", "copy", "--data", "mistyped.npz"]) == 2
    assert "mistyped.npz" in capsys.readouterr().err
    assert contents(".") == before


def test_a_changed_config_reruns_what_it_affects_and_keeps_the_earlier_run(
    run_copy, tiny_run, tiny_command
):
    before = contents(run_copy)
    assert main([*tiny_command, "--out", str(run_copy), "policy.gamma=0.5"]) == 0
    after = contents(run_copy)
    rerun = {path.stem for path in run_copy.glob("*.pt") if after[path] != before[path]}
    assert rerun == {"policy", "feedback"}
    assert Run.open(run_copy).config["policy"]["gamma"] == 0.5
    assert fingerprints(run_copy / "earlier/1") == fingerprints(tiny_run)
    assert Run.open(run_copy / "earlier/1").metrics() == Run.open(tiny_run).metrics()


def test_a_new_default_folder_reuses_the_stages_of_another(tiny_command, capsys):
    assert main([*tiny_command, "--until", "graph"]) == 0
    (first,) = Path("lightning_logs").glob("smoke-*")
    before = contents(first)
    assert main([*tiny_command, "--until", "graph", "graph.nodes=50"]) == 0
    (second,) = set(Path("lightning_logs").glob("smoke-*")) - {first}
    reused = re.findall(r"Reusing (\w+) from", capsys.readouterr().err)
    assert reused == ["explorer", "trajectories", "encoder"]
    assert contents(first) == before
    assert Run.open(second).graph().num_nodes <= 50


def test_an_edited_config_does_not_pass_for_the_finished_run(run_copy):
    config = run_copy / "config.yaml"
    config.write_text(config.read_text().replace("nodes: 100", "nodes: 9"))
    assert current_metrics(Run.open(run_copy)) == {}
    assert main(["run", str(config), "--out", str(run_copy), "--until", "graph"]) == 0
    assert Run.open(run_copy).graph().num_nodes <= 9
    assert not Run.open(run_copy).metrics()


def test_what_followed_from_a_missing_stage_is_made_again(run_copy, tiny_command):
    (run_copy / "encoder.pt").unlink()
    assert main([*tiny_command, "--out", str(run_copy), "--until", "encoder"]) == 0
    assert list(fingerprints(run_copy)) == ["explorer", "trajectories", "encoder"]
    assert (run_copy / "earlier/1/policy.pt").is_file()


def test_two_processes_cannot_share_a_folder(run_copy, tiny_command, capsys):
    with FileLock(run_copy / ".lock"):
        assert main([*tiny_command, "--out", str(run_copy)]) == 2
    assert "in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "umaze", "encoder.windw=3"], "did you mean window"),
        (["run", "--graph.nodes", "0"], "graph.nodes=0"),
        (["run", "--seed", "1", "graph.nodes=0"], "graph.nodes=0"),
        (["run", "umaze", "--graph.nodes"], "has no value"),
        (["run", "umaze", "--data", "gone.pt"], "gone.pt: no such file"),
        (["run", "umaze", "--trainer.acelerator", "cpu"], "did you mean accelerator"),
        (["run", "umaze", "--trainer.accelerator", "abacus"], "abacus"),
        (["run", "umaze", "--trainer.max_steps", "many"], "trainer.max_steps='many'"),
        (["run", "umaze", "--trainer.max_epochs", "2"], "set by `run`"),
        (["run", "umaze", "--trainer.logger", "Abacus"], "Abacus cannot be imported"),
        (["run", "umaze", "--trainer.callbacks", "3"], "takes a class"),
        (["run", "--print-config", "encoder.hidden=[1000000,1000000]"], "hidden"),
        (["run", "--print-config", "forward.hidden=[16000,16000,16000]"], "hidden"),
        (["run", "offline"], "give --data"),
        (["graph", "--data", "gone.npz"], "needs --out"),
        (["run", "umaze", "--trainer.strategy=ddp_spawn"], "only auto or ddp"),
        (["collect", "--trainer.accelerator=cpu", "--trainer.devices=2"], "only `run` and `fit`"),
        (["run", "umaze", "--trainer.precision", "64"], "use 32 or bf16-mixed"),
        (["eval", "nowhere"], "nowhere is not a folder"),
        (["eval", "umaze", "--episodes", "0"], "episodes=0"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_data_from_another_maze_is_refused(tiny_run, capsys):
    assert main(["run", "smoke", "--data", str(tiny_run), 'env.maze=["####","#..#","####"]']) == 2
    assert "It fits --maze umaze" in capsys.readouterr().err


def test_data_that_has_changed_is_read_again_and_is_not_missed_once_gone(
    run_copy, tiny_command, capsys, monkeypatch
):
    monkeypatch.setenv("HOME", str(run_copy.parent))
    command = [*tiny_command, "--data", "~/copy", "--out", "run", "--until", "graph"]
    assert main([*command, "graph.nodes=4000"]) == 2
    assert "graph.nodes (4000) is more than" in capsys.readouterr().err
    assert main(command) == 0
    before, data = fingerprints("run"), Run.open(run_copy).artifact("trajectories")
    data.tensors = {name: rows[1:] for name, rows in data.tensors.items()}
    data.save(run_copy / "trajectories.pt")
    assert main(command) == 0
    assert not set(before.values()) & set(fingerprints("run").values())
    before = contents("run")[Path("run/graph.pt")]
    run_copy.rename("gone")  # the run has its own copy
    assert main(command) == 0
    assert contents("run")[Path("run/graph.pt")] == before


def test_weights_that_blow_up_are_never_saved(tiny_command, capsys):
    assert main([*tiny_command, "--out", "run", "encoder.learning_rate=1e30"]) == 1
    assert "lower encoder.learning_rate" in capsys.readouterr().err
    assert not Path("run/encoder.pt").exists()


def test_eval_repeats_the_runs_score_and_changes_nothing(tiny_run, capsys):
    before = contents(tiny_run)
    assert main(["eval", str(tiny_run), "--episodes", "4", "--json"]) == 0
    stored = json.loads((tiny_run / "metrics.json").read_text())
    assert json.loads(capsys.readouterr().out).items() <= stored.items()
    assert contents(tiny_run) == before


def lightning(command, stage, data, *arguments):
    config = CONFIGS / f"{stage}.yaml"
    return [command, "--config", str(config), "--data.path", str(data), QUIET, *arguments]


@pytest.mark.parametrize(
    "stage", ["explorer", "encoder", "forward", "inverse", "strides", "policy"]
)
def test_fit_validate_and_test_serve_every_module(stage, tiny_run, capsys):
    before = contents(tiny_run)
    short = ["--model.steps=4", "--model.batch_size=32"]
    if stage in ("explorer", "policy"):
        short.append("--model.num_envs=4")
    assert main(lightning("fit", stage, tiny_run, *short)) == 0
    result = Run.open("lightning_logs/version_0/run")
    assert result.artifact(stage).settings["batch_size"] == 32
    assert result.artifact(stage).fingerprint != fingerprints(tiny_run).get(stage)

    (checkpoint,) = Path("lightning_logs/version_0/checkpoints").glob("epoch*")
    assert main(lightning("validate", stage, tiny_run, f"--ckpt_path={checkpoint}")) == 0
    assert "val/loss" in capsys.readouterr().out
    assert main(lightning("test", stage, result.folder)) == 0
    assert "test/loss" in capsys.readouterr().out
    assert contents(tiny_run) == before


def test_fit_takes_a_lone_dataset_and_flags_beat_the_checkpoint(tiny_run):
    Path("data.pt").write_bytes((tiny_run / "trajectories.pt").read_bytes())
    settings = ["--model.latent_size=5", "--model.final_learning_rate_ratio=1"]
    assert main(lightning("fit", "encoder", "data.pt", *settings, "--trainer.max_steps=2")) == 0
    (checkpoint,) = Path("lightning_logs/version_0/checkpoints").glob("epoch*")
    settings += [f"--ckpt_path={checkpoint}", "--model.learning_rate=0.25"]
    settings += ["--trainer.max_steps=4", "--trainer.max_epochs=2"]
    assert main(lightning("fit", "encoder", "data.pt", *settings)) == 0
    (checkpoint,) = Path("lightning_logs/version_1/checkpoints").glob("epoch*")
    stored = torch.load(checkpoint, weights_only=True)
    assert stored["global_step"] == 4
    assert stored["optimizer_states"][0]["param_groups"][0]["lr"] == 0.25
    later = lightning("fit", "forward", "lightning_logs/version_1/run", "--trainer.max_steps=1")
    assert main(later) == 0


@pytest.mark.slow
def test_fit_runs_on_two_processes(tiny_run):
    arguments = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=ddp"]
    arguments += [f"--model.{each}" for each in ("batch_size=32", "steps=256", "num_envs=4")]
    command = [sys.executable, "-m", "mirage_tl", *lightning("fit", "policy", tiny_run, *arguments)]
    subprocess.run(command, check=True, timeout=300)
    artifact = Run.open("lightning_logs/version_0/run").artifact("policy")
    # Two rollouts of 64 steps on each rank, after the explorer's 256.
    assert artifact.env_steps == 256
    assert artifact.tensors["normaliser.moments"][0, 0] == 256 + 256


def test_an_offline_policy_is_fitted_resumed_and_loaded(tiny_run):
    fit = lightning("fit", "offline-policy", tiny_run, "--model.steps=3")
    assert main(fit) == 0
    (checkpoint,) = Path("lightning_logs/version_0/checkpoints").glob("epoch*")
    assert main([*fit, f"--ckpt_path={checkpoint}", "--trainer.max_epochs=2"]) == 0
    first, second = (Run.open(f"lightning_logs/version_{n}/run").artifact("policy") for n in (0, 1))
    assert not torch.equal(*(each.tensors["mean.layers.0.weight"] for each in (first, second)))
    assert main(["eval", "lightning_logs/version_1/run", "--episodes", "2"]) == 0
