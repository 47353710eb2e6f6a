from pathlib import Path

import pytest
import torch

import mirage_tl
from mirage_tl.artifacts import replacing
from mirage_tl.errors import InputError
from mirage_tl.runs import Run


def edit(path, change):
    stored = torch.load(path, weights_only=True)
    change(stored)
    torch.save(stored, path)


@pytest.mark.parametrize("load", [mirage_tl.load, mirage_tl.load_graph])
def test_a_graph_is_never_used_with_another_encoder(run_copy, load):
    run = Run.open(run_copy)
    run.save("encoder", {name: value + 1 for name, value in run.load("encoder").tensors.items()})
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
        (lambda path: edit(path, lambda s: s.update(format=2)), "format version 2"),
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
