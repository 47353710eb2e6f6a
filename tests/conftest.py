import shutil

import hypothesis
import pytest
import torch
from tensordict import TensorDict

from mirage_tl.cli import main
from mirage_tl.maze.grid import Maze
from mirage_tl.runs import pipeline

hypothesis.settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")

# The smallest run that still passes through every stage.
TINY = [
    "env.episode_steps=20",
    *("explorer.steps=256", "explorer.num_envs=8", "explorer.batch_size=64"),
    *("policy.steps=512", "policy.num_envs=8", "policy.batch_size=64"),
    *("collect.num_envs=24", "collect.steps=20", "graph.nodes=100", "evaluation.episodes=4"),
    *("encoder.steps=8", "forward.steps=4", "inverse.steps=4"),
    *("strides.steps=4", "feedback.num_envs=4", "feedback.rounds=1", "feedback.steps=4"),
    "trainer.enable_progress_bar=false",
]


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    """They are half of a tiny run's time. `tiny_run` and commands in other processes draw them."""
    for name in ("draw_run", "write_report"):
        monkeypatch.setattr(pipeline, name, lambda *_: None)


@pytest.fixture(scope="session")
def tiny_command():
    return ["run", "smoke", *TINY]


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_command):
    folder = tmp_path_factory.mktemp("runs") / "tiny run"
    assert main([*tiny_command, "--out", str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def slide():
    """Moves points in a maze. A step that would end within 0.6 m of a wall slides along it."""

    def move(position, step, maze="umaze"):
        centres, halves = (torch.tensor(part).float() for part in Maze.of(maze).boxes())
        for axis in torch.eye(2):
            onward = position + step * axis
            blocked = ((onward[:, None] - centres).abs() < halves + 0.6).all(-1).any(-1)
            position = torch.where(blocked[:, None], position, onward)
        return position

    return move


@pytest.fixture(scope="session")
def wandering(slide):
    """Trajectories of points that follow random headings in the U maze, with an ant's widths."""
    torch.manual_seed(0)
    cells = torch.tensor(Maze.of("umaze").passages()[0]).float()
    position = cells.repeat(30, 1) + torch.rand(210, 2) * 2 - 1
    heading, path = torch.randn_like(position), []
    for _ in range(200):
        path.append(position)
        heading = torch.where(torch.rand(210, 1) < 0.03, torch.randn_like(heading), heading)
        position = slide(position, 0.1 * torch.nn.functional.normalize(heading, dim=-1))
    rows = {
        "achieved_goal": torch.stack(path, dim=1).flatten(0, 1),
        "observation": torch.randn(42_000, 27),
        "action": torch.rand(42_000, 8),
        "episode": torch.arange(42_000) // 200,
    }
    return TensorDict(rows, [42_000])


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    """A finished run that a test may damage."""
    return shutil.copytree(tiny_run, tmp_path / "copy")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ]
)
def device(request):
    return request.param
