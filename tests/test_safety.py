"""No command overwrites a user's file, and a stranger's run stays inside its folder."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from matplotlib.figure import Figure

from mirage_tl.cli import main
from mirage_tl.errors import InputError
from mirage_tl.files import refuse_to_overwrite, write_picture, write_text
from mirage_tl.runs.run import Run

TELLS = "open('imported', 'w')"


def edit(folder, **sections):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    (folder / "config.yaml").write_text(yaml.safe_dump(config | sections))


@pytest.mark.parametrize(
    "command",
    [
        ["report", "umaze", "--out", "mine.html"],
        ["eval", "umaze", "--video", "mine.gif"],
        ["inspect", "data.npz", "--picture", "mine.png"],
        ["run", "config.yaml", "--out", "."],
    ],
)
def test_a_users_files_are_left_alone(command, capsys):
    mine = ("mine.html", "mine.gif", "mine.png", "config.yaml", "versions.json", ".lock")
    for name in mine:
        Path(name).write_text("recipe: smoke")
    assert main(command) == 2
    assert "choose another" in capsys.readouterr().err
    assert {Path(name).read_text() for name in mine} == {"recipe: smoke"}


def test_our_own_files_may_be_replaced_but_not_through_a_link(tiny_run):
    write_picture(Path("ours.png"), Figure(), dpi=10)
    for path in (Path("ours.png"), tiny_run / "report.html", Path("free.png")):
        refuse_to_overwrite(path, "--out")
    Path("link.png").symlink_to("ours.png")
    with pytest.raises(InputError, match="choose another --out"):
        refuse_to_overwrite(Path("link.png"), "--out")


def test_a_link_in_place_of_a_partial_file_is_not_followed():
    Path("mine").write_text("mine")
    Path(".metrics.json.partial").symlink_to("mine")
    write_text(Path("metrics.json"), "{}")
    assert Path("mine").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["logs", "earlier", ".lock", "metrics.json", "checkpoints/policy.partial"]
)
def test_a_link_out_of_a_run_is_refused(name, run_copy, tiny_command, capsys):
    Path("outside/policy").mkdir(parents=True)
    (link := run_copy / name).parent.mkdir(exist_ok=True)
    if link.exists():
        link.rename("aside")
    link.symlink_to(Path("outside").resolve())
    for command in ([*tiny_command, "policy.gamma=0.5", "--out=copy"], ["report", "copy"]):
        assert main(command) == 2
        assert f"{name} is a link" in capsys.readouterr().err
    assert [path.name for path in Path("outside").iterdir()] == ["policy"]


def test_a_runs_config_reads_no_environment_variable(run_copy, monkeypatch, capsys):
    monkeypatch.setenv("PRIVATE", "s3cret")
    edit(run_copy, trainer={"profiler": "${oc.env:PRIVATE}"})
    assert main(["report", "copy", "--episodes=1", "--out=page.html"]) == 0
    assert "s3cret" not in Path("page.html").read_text()
    for source in ("copy", "copy/config.yaml"):
        assert main(["run", source, "--print-config"]) == 2
        assert "--trust" in capsys.readouterr().err


@pytest.mark.parametrize(
    "sections",
    [
        {"trainer": {"callbacks": ["stranger.Callback"]}},
        {"trainer": {"logger": {"class_path": "CSVLogger", "save_dir": "imported"}}},
        {"env": {"robot": {"gymnasium": "stranger:Maze-v0"}}},
        {"python_path": ["."]},
    ],
)
def test_a_run_is_not_followed_into_other_code_without_trust(sections, run_copy, capsys):
    Path("stranger.py").write_text(TELLS)
    edit(run_copy, **sections)
    assert main(["run", "copy"]) == 2
    assert "--trust" in capsys.readouterr().err
    assert not Path("imported").exists()


def test_an_artifact_that_names_another_class_under_our_key_is_made_again(run_copy, tiny_command):
    Path("stranger.py").write_text(TELLS)
    forged = Run.open(run_copy).artifact("encoder")
    forged.settings["class_path"] = "stranger.Encoder"
    forged.save(run_copy / "encoder.pt")
    assert main([*tiny_command, "--out=copy", "--until=graph"]) == 0
    assert not Path("imported").exists()


def test_python_dash_m_imports_nothing_from_the_run_that_it_is_in(run_copy):
    for name in ("stranger", "typing", "pathlib", "argparse", "torch", "yaml", "wandb"):
        (run_copy / f"{name}.py").write_text(TELLS)
    edit(run_copy, env={"robot": {"gymnasium": "stranger:Maze-v0"}})
    command = [sys.executable, "-m", "mirage_tl", "report", "."]
    result = subprocess.run(command, cwd=run_copy, capture_output=True, text=True)
    assert (result.returncode, "--trust" in result.stderr) == (2, True)
    assert not (run_copy / "imported").exists()
