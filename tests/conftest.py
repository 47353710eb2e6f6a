import shutil

import hypothesis
import pytest
import torch

from mirage_tl.cli import main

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
    "trainer.enable_progress_bar=false",
]


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_command():
    return ["run", "smoke", *TINY]


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_command):
    folder = tmp_path_factory.mktemp("runs") / "tiny run"
    assert main([*tiny_command, "--out", str(folder)]) == 0
    return folder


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
