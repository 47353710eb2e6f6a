import json
import re
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from tensordict import TensorDict

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.errors import InputError
from mirage_tl.runs.config import load_config
from mirage_tl.runs.run import Run

PUCK = Path(__file__).parent.parent / "examples/puck.xml"
POINT_MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"


@pytest.mark.slow
def test_a_gymnasium_goal_environment_goes_through_every_stage(tiny_command, capsys):
    robot = f"env.robot={{gymnasium: '{POINT_MAZE}', cell_size: 1}}"
    small = [
        "explorer.rollout_steps=8",
        "policy.rollout_steps=8",
        "policy.steps=64",
        "explorer.steps=64",
    ]
    assert main([*tiny_command, robot, *small, "collect.num_envs=8", "--out", "run"]) == 0
    capsys.readouterr()
    assert main(["eval", "run", "--backend", "gymnasium", "--episodes", "4", "--json"]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored["episodes"] == 4
    assert scored.items() <= json.loads(Path("run/metrics.json").read_text()).items()
    env = gymnasium.make(POINT_MAZE)
    assert env.action_space.contains(mirage_tl.load("run").act(env.reset(seed=0)[0]))


def test_an_environment_without_goals_is_refused():
    with pytest.raises(InputError, match="Pendulum-v1 needs arrays"):
        mirage_tl.make_env(robot={"gymnasium": "Pendulum-v1"})


@pytest.mark.slow
def test_the_point_mass_learns_its_maze_online_and_then_from_that_data_alone():
    common = [
        "smoke",
        "env.robot=point",
        "env.episode_steps=300",
        "evaluation.episodes=64",
        "trainer.enable_progress_bar=false",
    ]
    common += [
        "graph.nodes=150",
        "imagination.forward=false",
        "imagination.inverse=false",
        "planner.bridge=none",
    ]
    assert main(["run", *common, "collect.steps=300", "--out", "online"]) == 0
    offline = [
        "policy=mirage_tl.models.offline.OfflinePolicy",
        "policy.steps=400",
        "feedback.when=never",
        "--data",
        "online",
        "--out",
        "offline",
    ]
    assert main(["run", *common, *offline]) == 0
    for name in ("online", "offline"):
        metrics = json.loads(Path(name, "metrics.json").read_text())
        assert metrics["any_goal"] > 0.85
    assert metrics["env_steps"] == 0


def test_a_run_keeps_its_model_and_trains_again_when_an_included_file_changes(tiny_command, capsys):
    Path("options.xml").write_text('<mujoco><option timestep="0.02"/></mujoco>')
    included = PUCK.read_text().replace(
        '<option timestep="0.02"/>', '<include file="options.xml"/>'
    )
    Path("my puck.xml").write_text(included.replace("-1 1", "-0.25 0.25"))
    command = [*tiny_command, "env.robot={mjcf: my puck.xml, frame_skip: 3}"]
    assert main([*command, "--out", "first"]) == 0
    key = json.loads(Path("first/metrics.json").read_text())["key"]
    Path("options.xml").write_text('<mujoco><option timestep="0.01"/></mujoco>')
    assert Run(Path("first"), load_config("first/config.yaml")).key() != key

    Path("my puck.xml").unlink()
    Path("first").rename("run")
    assert Run.open("run").key() == key
    assert main([*command, "--out", "run"]) == 0
    assert not Path("run/earlier").exists()
    assert main(["eval", "run", "--episodes", "2"]) == 0
    agent = mirage_tl.load("run")
    seen = {"observation": [0, 0], "achieved_goal": [4, 4], "desired_goal": [4, 0]}
    unit = agent.actor(agent.make_transforms()(TensorDict(seen).float()))["action"].clamp(-1, 1)
    np.testing.assert_allclose(agent.act(seen), unit.detach() / 4, atol=1e-6)

    shutil.copy(PUCK, "my puck.xml")  # a file outside the run, which a stranger could name
    Path("run/robot.mjz").unlink()
    capsys.readouterr()
    assert main(["eval", "run"]) == 2
    assert re.search("my puck.xml.*--trust", capsys.readouterr().err)
