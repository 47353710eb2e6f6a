"""The package's imports go one way, and learning from data needs no simulator."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import mirage_tl

PACKAGE = Path(mirage_tl.__file__).parent
# Each may import only itself and those before it.
LAYERS = ["errors", "files", "blocks", "parts", "envs", "data", "graph", "transforms", "models"]
LAYERS += ["events", "agent", "maze", "evaluation", "runs", "cli", "__main__"]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported(node):
    """The package's modules that a piece of syntax imports, inside its functions too."""
    if isinstance(node, ast.FunctionDef) and node.name == "from_run":
        return set()  # `Planner.from_run` is a shortcut to the top layer
    names = set()
    if isinstance(node, ast.Import):
        names = {each.name for each in node.names}
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        inner = (f"{node.module}.{each.name}" for each in node.names)
        names = {name if name in MODULES else node.module for name in inner}
    return (names & MODULES.keys()).union(*map(imported, ast.iter_child_nodes(node)))


IMPORTS = {
    name: imported(ast.parse(path.read_bytes()))
    for name, path in MODULES.items()
    if name != "mirage_tl"  # its names are imported on first use
}


def layer(module):
    return LAYERS.index(module.split(".")[1]) if "." in module else len(LAYERS)


def test_no_module_imports_a_later_layer():
    assert "mirage_tl.maze.env" in IMPORTS["mirage_tl.maze.task"]  # from inside a function
    upward = [(a, b) for a, needs in IMPORTS.items() for b in needs if layer(b) > layer(a)]
    assert upward == []


def test_the_imports_have_no_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == IMPORTS.keys()


def test_at_most_six_modules_lie_beside_the_folders():
    assert len(list(PACKAGE.glob("*.py"))) <= 6


@pytest.mark.slow
def test_acting_and_offline_training_need_no_simulator(tiny_run, tiny_command):
    settings = [each for each in tiny_command[2:] if not each.startswith("policy.")]
    script = f"""
import sys

# As if they were not installed, since TorchRL imports MuJoCo wherever it finds it.
sys.modules.update(mujoco=None, mujoco_warp=None, warp=None)
import mirage_tl

settings = *{settings}, "policy.steps=4"
for stage in ("planner", "policy"):
    trained = mirage_tl.run("offline", *settings, data={str(tiny_run)!r}, until=stage)
for source in (trained, "umaze"):
    print(mirage_tl.load(source).act([0.5] * 29, [1, 1]).shape)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "(8,)\n" * 2), result.stderr
