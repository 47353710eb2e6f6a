"""The manual's examples run as written."""

import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest
from omegaconf import OmegaConf

from mirage_tl.cli import main
from mirage_tl.runs.config import PRESETS

ROOT = Path(__file__).parent.parent


def blocks(language, *pages):
    text = "\n".join((ROOT / page).read_text() for page in pages)
    return re.findall(rf"```{language}\n(.*?)```", text, flags=re.DOTALL)


@pytest.mark.parametrize(
    "code",
    blocks("python", "README.md", "docs/python.md", "docs/extending.md"),
    ids=lambda code: code[-30:],
)
def test_python_examples(code, capsys, smaller_smoke, monkeypatch):
    """Each as a module, since a run imports a user's classes by name."""
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    exec(code, vars(module))
    assert capsys.readouterr().out


@pytest.fixture
def smaller_smoke(tiny_command, monkeypatch):
    """The real one has a test of its own."""
    smaller = OmegaConf.merge(
        OmegaConf.load(PRESETS["smoke"]), OmegaConf.from_cli(tiny_command[2:])
    )
    OmegaConf.save(smaller, "smaller.yaml")
    monkeypatch.setitem(PRESETS, "smoke", Path("smaller.yaml"))


@pytest.mark.slow
def test_command_examples(smaller_smoke):
    for folder in ("configs", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    commands = "".join(
        blocks("sh", "docs/usage.md", "docs/variants.md", "docs/data.md")
    ).splitlines()
    commands.remove("mirage-tl run umaze --seed 1")  # the full recipe
    assert len(commands) >= 7
    for command in commands:
        assert main(shlex.split(command)[1:]) == 0, command
