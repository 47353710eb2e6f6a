"""What `run` and `sweep` do with loggers, callbacks, accelerators and SLURM."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator

from mirage_tl.cli import main
from mirage_tl.errors import InputError
from mirage_tl.models.encoder import Encoder
from mirage_tl.runs.run import Run
from mirage_tl.runs.training import check_trainer_flags, with_defaults


def test_a_run_takes_a_logger_and_callbacks_and_keeps_its_earlier_stages(run_copy):
    own = ["--trainer.logger", "CSVLogger", "--trainer.callbacks+=ModelCheckpoint"]
    own += ["--trainer.callbacks+=TQDMProgressBar", "trainer.enable_progress_bar=true"]
    explorer = (run_copy / "explorer.pt").stat().st_mtime_ns
    assert main(["run", "copy", "--until=encoder", "encoder.steps=4", *own]) == 0
    (table,) = run_copy.glob("logs/encoder/**/metrics.csv")
    assert "val/loss" in table.read_text()
    (saved,) = run_copy.glob("logs/encoder/checkpoints/*.ckpt")
    assert torch.load(saved, weights_only=True)["global_step"] == 4
    assert (run_copy / "explorer.pt").stat().st_mtime_ns == explorer


def test_a_sweep_logs_each_run_to_wandb_with_its_stages_apart(tiny_command, monkeypatch):
    wandb = MagicMock(run=None)
    wandb.init.side_effect = lambda **_: setattr(wandb, "run", run) or run
    wandb.finish.side_effect = lambda: setattr(wandb, "run", None)
    wandb.wandb_run.Run = wandb.sdk.lib.RunDisabled = type(run := MagicMock())
    modules = {"": wandb, ".sdk.lib": wandb.sdk.lib, ".wandb_run": wandb.wandb_run}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"wandb{name}", module)
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", True)
    logger = "trainer.logger={class_path: WandbLogger, project: mazes}"
    assert main(["sweep", *tiny_command[1:], logger, "--seeds", "0"]) == 0
    assert [call.kwargs["project"] for call in wandb.init.call_args_list] == ["mazes"]
    logged = {name for call in run.log.call_args_list for name in call.args[0]}
    assert {"encoder-val/loss", "forward-val/loss"} <= logged
    assert wandb.run is None


def test_a_logger_whose_library_is_missing_is_refused(monkeypatch):
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", False)
    with pytest.raises(InputError, match=r"trainer\.logger"):
        check_trainer_flags({"logger": "WandbLogger"})


def test_on_a_mac_auto_is_not_apples_gpu(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(MPSAccelerator, "parse_devices", staticmethod(lambda _: [0]))
    assert check_trainer_flags({"accelerator": "auto"}).root_device.type != "mps"
    with pytest.raises(InputError, match="no float64"):
        check_trainer_flags({"accelerator": "mps"})


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ({"num_nodes": 2}, 4),
        ({"strategy": "ddp"}, 8),
        ({"num_nodes": 2, "devices": 1}, 1),
        ({}, 1),
    ],
)
def test_a_cluster_says_how_many_devices_a_node_has(flags, devices, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert with_defaults(flags)["devices"] == devices


def test_a_requeued_job_resumes_its_own_run(run_copy, monkeypatch):
    for name, value in {"NTASKS": "1", "JOB_ID": "7", "JOB_NAME": "mine"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    Path("hpc_ckpt_1.ckpt").write_text("another job's")
    asked, seen, step = [], [], Encoder.training_step

    def scontrol(command, **_):
        asked.append(command)
        os.kill(os.getpid(), signal.SIGTERM)

    def warned_once(self, batch):
        seen.append(self.global_step)
        if len(seen) == 3:
            signal.raise_signal(signal.SIGUSR1)
        return step(self, batch)

    monkeypatch.setattr(subprocess, "run", scontrol)
    monkeypatch.setattr(Encoder, "training_step", warned_once)
    command = ["run", "copy", "--until=encoder", "encoder.steps=6"]
    with pytest.raises(SystemExit, match="143"):
        main(command)
    assert main(command) == 0
    assert asked == [["scontrol", "requeue", "7"]]
    assert seen == list(range(6))
    assert Run.open(run_copy).has("encoder")
