import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.errors import InputError
from mirage_tl.files import replacing
from mirage_tl.runs.artifacts import FORMAT_VERSION, Artifact
from mirage_tl.runs.run import Run


def edit(path, change):
    stored = torch.load(path, weights_only=True)
    change(stored)
    torch.save(stored, path)


@pytest.mark.parametrize("load", [mirage_tl.load, mirage_tl.load_graph])
def test_a_graph_is_never_used_with_another_encoder(run_copy, load):
    encoder = Run.open(run_copy).artifact("encoder")
    encoder.tensors = {name: value + 1 for name, value in encoder.tensors.items()}
    encoder.save(run_copy / "encoder.pt")
    with pytest.raises(InputError, match=r"another encoder.*do not belong together"):
        load(run_copy)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "has no encoder.pt"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_text("hello"), "is damaged"),
        (
            lambda path: path.write_bytes(path.with_name("forward.pt").read_bytes()),
            "holds the forward",
        ),
        (lambda path: torch.save(torch.zeros(1), path), "not a mirage-tl artifact"),
        (lambda path: edit(path, lambda s: s.update(format=99)), "format version 99"),
        (lambda path: edit(path, lambda s: s["tensors"]["trunk.0.bias"].add_(1)), "fingerprint"),
    ],
)
def test_a_damaged_artifact_is_named(run_copy, damage, message):
    damage(run_copy / "encoder.pt")
    with pytest.raises(InputError, match=message):
        mirage_tl.load(run_copy)


def test_loading_runs_no_code(run_copy):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (Path("touched"),)

    torch.save(Toucher(), run_copy / "policy.pt")
    with pytest.raises(InputError, match=r"policy\.pt"):
        mirage_tl.load(run_copy)
    assert not Path("touched").exists()


def test_a_failed_write_leaves_the_old_file():
    path = Path("result")
    path.write_text("old")

    def fail_halfway():
        with replacing(path) as file:
            file.write(b"ne")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail_halfway()
    assert path.read_text() == "old"
    assert list(Path().iterdir()) == [path]


def test_a_full_disk_is_named_and_leaves_the_last_good_file():
    Artifact("graph", {"x": torch.ones(1)}, {}).save(path := Path("graph.pt"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match=r"graph\.pt could not be written: File too large"):
            Artifact("graph", {"x": torch.zeros(10**6)}, {}).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Artifact.load(path, "graph").tensors["x"].tolist() == [1]
    assert list(Path().iterdir()) == [path]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_a_run_of_each_stored_format_acts_as_it_did_and_counts_as_finished(version):
    stored = Path(__file__).parent / "stored" / f"format-{version}"
    case = json.loads(stored.with_suffix(".json").read_text())
    action = mirage_tl.load(stored).act(case["observation"])
    np.testing.assert_allclose(action, case["action"], atol=1e-4)
    shutil.copytree(stored, "run")
    assert main(["run", "run/config.yaml", "--out", "run"]) == 0
    assert {path.name: path.read_bytes() for path in Path("run").glob("[!.]*")} == {
        path.name: path.read_bytes() for path in stored.iterdir()
    }


def test_auto_is_saved_as_auto_and_an_artifact_records_what_it_became(tiny_run):
    run = Run.open(tiny_run)
    policy = run.artifact("policy")
    assert run.config["policy"]["rollout_steps"] == policy.settings["rollout_steps"] == "auto"
    assert policy.resolved == {"rollout_steps": 16, "progress_reward": 1.0, "frame": "body"}


def test_a_connected_graph_needs_no_inverse_model(wandering):
    small = "encoder.steps=50", "graph.nodes=40", "forward.steps=2", "strides.steps=2"
    folder = mirage_tl.run("umaze", *small, data=wandering, until="planner")
    assert not Run.open(folder).has("inverse")
    cut = "imagination={cut_into: 2, forward: false, inverse: false}", "inverse.steps=2"
    folder = mirage_tl.run("umaze", *small, *cut, data=wandering, until="planner")
    assert Run.open(folder).has("inverse")
