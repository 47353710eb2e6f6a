"""A user's own encoder, policy, robot, task and stage, by `class_path` and as instances."""

import importlib
import json
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.errors import InputError
from mirage_tl.maze.task import MazeTask
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.ppo import PPO
from mirage_tl.parts.base import Stage
from mirage_tl.runs.config import load_config
from mirage_tl.runs.run import Run

if TYPE_CHECKING:
    from torch_geometric.data import Data

TESTS = Path(__file__).parent
QUIET = ["trainer.enable_progress_bar=false", "evaluation.episodes=4"]
SMALL = [*QUIET, "encoder.steps=4", "graph.nodes=12", "forward.steps=2", "inverse.steps=2"]
SMALL += ["collect.num_envs=8", "collect.steps=40", "planner.bridge=none"]
SMALL_PPO = {"steps": 128, "num_envs": 4, "rollout_steps": 8, "batch_size": 16}
EXAMPLE = [*SMALL, "env.episode_steps=20", "explorer={steps: 128, num_envs: 8, batch_size: 64}"]
EXAMPLE += [f"policy.{name}={value}" for name, value in SMALL_PPO.items()]


def forget():
    """Leaves Python as a new process would find it."""
    sys.path[:] = [each for each in sys.path if not each.startswith(str(Path.cwd().parent))]
    for name in ("parts", "own_parts", "stranger"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def a_users_folders(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copytree(TESTS.parent / "examples" / "own_parts", "example")
    shutil.copytree(TESTS / "own", "project")
    forget()
    yield
    forget()


@pytest.fixture
def own():
    sys.path.append(str(Path("project").resolve()))
    return importlib.import_module("own_parts")


def config_file(**sections):
    Path("project/run.yaml").write_text(yaml.safe_dump(sections))
    return "project/run.yaml"


def flat(name, **settings):
    return {"class_path": f"own_parts.{name}", **settings}


def nested(name, **settings):
    return {"class_path": f"own_parts.{name}", "init_args": settings}


def named(instance):
    return f"{type(instance).__module__}.{type(instance).__name__}"


def test_the_example_trains_and_is_scored_only_with_trust(monkeypatch, capsys):
    home = Path.cwd()
    monkeypatch.chdir("example")
    assert main(["run", "run.yaml", *EXAMPLE, "--out", "../puck"]) == 0
    monkeypatch.chdir(home)
    forget()
    capsys.readouterr()

    assert main(["eval", "puck"]) == 2
    assert "parts.Puck, parts.ResidualNetwork, parts.TripletEncoder" in capsys.readouterr().err
    assert "parts" not in sys.modules

    assert main(["eval", "puck", "--trust", "--json", "--episodes", "4"]) == 0
    assert json.loads(capsys.readouterr().out).items() <= Run.open("puck").metrics().items()
    agent = mirage_tl.load("puck", trust=True)
    used = agent.planner.encoder, agent.policy.mean.layers[0], agent.robot
    assert list(map(named, used)) == ["parts.TripletEncoder", "parts.ResidualNetwork", "parts.Puck"]
    assert sys.modules["parts"].__file__ == str(home / "example" / "parts.py")


def test_editing_a_users_file_makes_its_stages_again_and_keeps_the_others(capsys):
    policy = SMALL_PPO | {"network": flat("Layer")}
    settings = "env.robot=point", "explorer={steps: 0}", "imagination={inverse: false}"
    command = ["run", config_file(policy=policy), *SMALL, *settings, "env.episode_steps=20"]
    assert main([*command, "--out", "run"]) == main([*command, "--out", "run"]) == 0
    assert not Path("run/earlier").exists()

    source = Path("project/own_parts.py")
    source.write_text(source.read_text().replace("(inputs).tanh()", "(inputs).relu()"))
    forget()
    assert main([*command, "--out", "run"]) == 0
    before, after = Run.open("run/earlier/1"), Run.open("run")
    assert before.artifact("policy").fingerprint != after.artifact("policy").fingerprint
    assert "keeping explorer, trajectories, encoder, graph" in capsys.readouterr().err


def test_one_folders_module_never_passes_for_anothers():
    source = config_file(env=flat("WideTask"))
    shutil.copytree("project", "other")
    assert load_config(source)["env"] == load_config("other/run.yaml")["env"]
    Path("other/own_parts.py").write_text("class WideTask: ...")
    with pytest.raises(InputError, match=r"project/own_parts\.py would be imported in place of"):
        load_config("other/run.yaml")


def test_torchs_own_layers_serve_as_a_backbone(own):
    backbone = nn.Sequential(nn.Linear(30, 7, bias=False), nn.LeakyReLU(0.3), own.Layer(5))
    encoder = Encoder(backbone=backbone, steps=2)
    folder = mirage_tl.run("umaze", *SMALL, env=own.WideTask(), encoder=encoder, until="encoder")
    first, second, third = Run.open(folder, trust=True).get("encoder").trunk[0]
    assert (first.out_features, first.bias, second.negative_slope, third.width) == (7, None, 0.3, 5)


def test_an_instance_that_could_not_be_built_again_is_refused():
    class Inner(Encoder): ...

    with pytest.raises(InputError, match="outside any function"):
        mirage_tl.run(encoder=Inner())
    forgetful = nn.TransformerEncoderLayer(8, 2)
    with pytest.raises(InputError, match="TransformerEncoderLayer"):
        mirage_tl.run(encoder=Encoder(backbone=forgetful))


def wide_parts(form):
    return {
        "env": form("WideTask", episode_steps=10),
        "encoder": form("Projection", stretch=2.0, latent_size=3, steps=4),
        "policy": form("Cloning", window=3, steps=4),
        "degrees": form("Degrees", times=2),
    }


def check_wide_parts(folder):
    run, agent = Run.open(folder, trust=True), mirage_tl.load(folder, trust=True)
    encoder, policy, task = agent.planner.encoder, agent.policy, run.get("task")
    assert (named(task), task.episode_steps) == ("own_parts.WideTask", 10)
    assert (named(encoder), encoder.stretch, encoder.latent_size) == ("own_parts.Projection", 2, 3)
    assert (named(policy), policy.window) == ("own_parts.Cloning", 3)
    assert run.get("degrees")["degree"].sum() == 2 * run.get("graph").num_edges
    assert run.metrics()["episodes"] == 4


@pytest.mark.parametrize("form", [flat, nested])
def test_a_task_an_encoder_a_policy_and_a_stage_by_class_path(form):
    assert main(["run", config_file(**wide_parts(form)), *SMALL, "--out", "run"]) == 0
    forget()
    check_wide_parts("run")


def test_the_same_as_instances(own):
    parts = wide_parts(lambda name, **settings: getattr(own, name)(**settings))
    folder = mirage_tl.run("umaze", *SMALL, **parts)
    assert not parts["encoder"].is_built  # a copy was trained
    forget()
    check_wide_parts(folder)


def test_the_same_in_a_sweep():
    command = ["sweep", config_file(**wide_parts(flat)), *SMALL, "--seeds", "0"]
    assert main([*command, "--results", "results.json"]) == 0
    check_wide_parts(next(Path("lightning_logs").glob("run-seed0-*")))


def test_a_robot_a_backbone_a_network_and_an_extension_as_instances(own):
    sys.path.append(str(Path("example").resolve()))
    extras = {"network": own.Layer(6), "extensions": [own.Pull(towards=0.5)], "learning_rate": 0.02}
    parts = {
        "env": MazeTask(robot=importlib.import_module("parts").Puck(force=9), episode_steps=20),
        "encoder": Encoder(backbone=own.Layer(5), steps=4),
        "policy": PPO(**SMALL_PPO, **extras),
    }
    settings = "explorer.steps=0", "imagination={forward: false, inverse: false}"
    folder = mirage_tl.run("umaze", *SMALL, *settings, **parts)
    assert mirage_tl.run("umaze", *SMALL, *settings, **parts) == folder
    forget()
    agent = mirage_tl.load(folder, trust=True)
    assert (named(agent.robot), agent.robot.force) == ("parts.Puck", 9)
    assert (agent.planner.encoder.trunk[0].width, agent.policy.mean.layers[0].width) == (5, 6)
    seen = {"observation": [0, 0], "achieved_goal": [2, 2], "desired_goal": [2, -2]}
    assert agent.act(seen) == pytest.approx([0.5, 0.5], abs=0.2)


@pytest.mark.parametrize(
    ("stage", "model", "expected"),
    [
        ("encoder", nested("Projection", steps=2), "own_parts.Projection"),
        ("policy", nested("Cloning", steps=2), "own_parts.Cloning"),
        (
            "policy",
            {
                "class_path": "mirage_tl.models.ppo.PPO",
                "init_args": SMALL_PPO
                | {"network": nested("Layer", width=3), "extensions": [nested("Pull")]},
            },
            "mirage_tl.models.ppo.PPO",
        ),
    ],
)
def test_fit_trains_a_users_module_on_a_users_task(stage, model, expected, capsys):
    source = config_file(env=flat("WideTask"))
    assert main(["run", source, *SMALL, "--until", "imagination", "--out", "run"]) == 0
    forget()
    command = ["fit", "--config", config_file(model=model), "--data.path", "run"]
    assert main(command) == 2
    assert "own_parts.WideTask, from outside" in capsys.readouterr().err
    assert main([*command, "--trust"]) == 0
    forget()
    assert (
        named(Run.open(max(Path("lightning_logs").glob("version_*/run")), trust=True).get(stage))
        == expected
    )


@pytest.mark.parametrize("policy", ["own", pytest.param("ppo", marks=pytest.mark.slow)])
def test_a_whole_state_as_the_goal_is_learned(own, policy):
    ppo = {"steps": 60_000, "num_envs": 64, "batch_size": 256, "hidden": [32]}
    parts = {"env": own.WideTask(), "policy": ppo}
    if policy == "own":
        parts["encoder"] = own.Projection(steps=60, latent_size=4, learning_rate=0.02)
        parts["policy"] = own.Cloning(steps=100, learning_rate=0.2)
    settings = ["collect={num_envs: 64, steps: 80}", "graph.nodes=60", "encoder.steps=100"]
    folder = mirage_tl.run("umaze", *SMALL, *settings, "evaluation.episodes=64", **parts)
    assert Run.open(folder).metrics()["success"] > 0.8  # at random it is below 0.3

    agent = mirage_tl.load(folder, trust=True)
    state, goal = torch.tensor([[-0.8, -0.8], [0.8, 0.8]]) @ own.WideEnv.mixing
    assert (agent.act(state, goal) > 0).all()
    route = agent.plan(state, goal)
    assert route.positions is None
    assert np.linalg.norm(route.states[[0, -1]] - np.stack([state, goal]), axis=1).max() < 0.4
    assert main(["report", str(folder), "--trust", "--episodes", "2"]) == 0


@pytest.mark.parametrize("policy", [flat("Cloning", steps=4), SMALL_PPO], ids=["own", "ppo"])
def test_images_pass_through_every_stage(policy):
    encoder = {"backbone": flat("Convolution", channels=2)}
    source = config_file(env=flat("DotTask"), encoder=encoder, policy=policy)
    assert main(["run", source, *SMALL, "--out", "run"]) == 0
    assert main(["report", "run", "--trust", "--episodes", "2"]) == 0

    run, agent = Run.open("run", trust=True), mirage_tl.load("run", trust=True)
    images = run.get("trajectories")["observation"]
    assert (images.dtype, images.shape[1:]) == (torch.uint8, (6, 6, 3))
    starts, goals = images[:3].numpy(), images[-3:].numpy()
    assert agent.act(starts[0], goals[0]) == pytest.approx(agent.act(starts, goals)[0], abs=1e-5)
    route = agent.plan(starts[0], goals[0])
    assert (route.states.dtype, route.states.shape[1:]) == (np.uint8, (6, 6, 3))


STRANGER = "stranger.Thing"
LAYERS = "mirage_tl.parts.classes.Layers"
OURS = "mirage_tl.models.ppo.PPO"


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config", {"encoder": {"class_path": STRANGER}}),
        ("config", {"encoder": STRANGER}),
        ("config", {"encoder": {"class_path": "mirage_tl_stranger.Thing"}}),
        ("config", {"encoder": {"backbone": STRANGER}}),
        ("config", {"encoder": {"backbone": f"{{class_path: {STRANGER}}}"}}),
        ("config", {"policy": {"class_path": OURS, "init_args": {"network": STRANGER}}}),
        ("config", {"policy": {"extensions": [STRANGER]}}),
        ("config", {"imagination": {"edits": [{"class_path": STRANGER}]}}),
        ("config", {"planner": {"mode": STRANGER}}),
        ("config", {"encoder": {"backbone": {"class_path": LAYERS, "layers": [STRANGER]}}}),
        ("config", {"metric": STRANGER}),
        ("config", {"env": {"robot": STRANGER}}),
        ("config", {"own": {"class_path": STRANGER}}),
        (
            "config",
            {
                "collect": {
                    "class_path": "mirage_tl.runs.trajectories.GivenData",
                    "source": {"class_path": STRANGER},
                }
            },
        ),
        ("encoder", {"class_path": STRANGER}),
        ("encoder", {"backbone": STRANGER}),
        ("policy", {"extensions": [{"class_path": STRANGER}]}),
    ],
    ids=str,
)
def test_an_untrusted_run_imports_nothing(run_copy, file, change, capsys):
    sys.path.append(str(run_copy))
    for name in ("stranger", "mirage_tl_stranger"):
        (run_copy / f"{name}.py").write_text("open('imported', 'w').close()")
    if file == "config":
        path = run_copy / "config.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | change))
    else:
        artifact = Run.open(run_copy).artifact(file)
        artifact.settings |= change
        artifact.save(run_copy / f"{file}.pt")
    assert main(["eval", str(run_copy), "--episodes", "1"]) == 2
    assert "stranger" in (message := capsys.readouterr().err)
    assert "--trust" in message
    assert not Path("imported").exists()


def test_a_gymnasium_id_that_names_a_module_needs_trust_too(run_copy):
    path = run_copy / "config.yaml"
    env = {"env": {"robot": {"gymnasium": "stranger:Thing-v0"}}}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | env))
    with pytest.raises(InputError, match="names stranger:Thing-v0"):
        Run.open(run_copy).get("task")
    for artifact in run_copy.glob("*.pt"):  # the specs must then come from an environment
        artifact.unlink()
    with pytest.raises(InputError, match="names stranger:Thing-v0"):
        mirage_tl.load(run_copy)


def test_a_stored_config_reads_no_environment_variable(run_copy, monkeypatch):
    monkeypatch.setenv("SECRET", "medium")
    path = run_copy / "config.yaml"
    path.write_text(path.read_text().replace("maze: umaze", "maze: ${oc.env:SECRET}"))
    with pytest.raises(InputError, match=r"oc\.env:SECRET"):
        mirage_tl.load(run_copy)


def test_a_part_may_name_types_that_only_a_type_checker_imports():
    class Annotated(Stage):
        size: int = 3
        last: Data

        def __init__(self, first: Data | None = None, **settings):
            super().__init__(**settings)

        def build(self, graph: Data, seed: int = 0) -> Data:
            return graph

    assert Annotated().needs() == {"graph": True, "seed": False}
    assert Annotated().size == 3
