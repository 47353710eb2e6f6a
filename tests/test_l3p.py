import json
import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import distributions

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.envs.joints import mend_joint_access
from mirage_tl.errors import InputError
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.reference import make_reference_env
from mirage_tl.maze.task import MazeTask
from mirage_tl.models.l3p import L3P
from mirage_tl.models.reachability import Mixture, action_value
from mirage_tl.runs import training
from mirage_tl.runs.config import CONFIGS, load_config
from mirage_tl.runs.pipeline import Pipeline
from mirage_tl.runs.run import Run

TINY = [
    *("l3p.steps=320", "l3p.num_envs=4", "l3p.episode_steps=20", "l3p.batch_size=16"),
    *("l3p.hidden=[16]", "l3p.landmarks=6", "l3p.extras=2", "l3p.mixture_batch=8"),
    *("l3p.random_steps=80", "env.episode_steps=10", "evaluation.episodes=2"),
    "trainer.enable_progress_bar=false",
]
STORED = Path(__file__).parent / "stored" / "format-1"
QUICK = [*TINY, "trainer.limit_val_batches=0"]


@pytest.fixture(scope="module")
def l3p_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "l3p"
    assert main(["run", "l3p-pointmaze", *TINY, "--out", str(folder)]) == 0
    return folder


def test_q_is_the_return_of_d_costly_steps():
    expected = [0, -1, -1.9, -2.71]
    assert action_value(torch.arange(4.0), 0.9).tolist() == pytest.approx(expected)


def test_the_mixtures_likelihood_is_torchs():
    mixture, codes = Mixture(5, 3), torch.randn(7, 3)
    parts = distributions.Normal(mixture.means, mixture.log_deviation.exp())
    reference = distributions.MixtureSameFamily(
        distributions.Categorical(torch.ones(5)), distributions.Independent(parts, 1)
    )
    torch.testing.assert_close(mixture(codes), reference.log_prob(codes))


@pytest.mark.parametrize(
    ("ahead", "settings", "expected"),
    [
        (2.0, {}, [-0.75, -1.75]),
        (2.0, {"must_stay": False}, [0, -1.75]),
        (2.0, {"value_bound": 1.0}, [-0.75, -1]),
        (-1.0, {}, [0, 0]),
    ],
)
def test_the_critics_target_by_hand(ahead, settings, expected):
    module = L3P(gamma=0.5, **settings).initialise(task=MazeTask(robot="point"))
    module.target.steps = lambda *_: torch.full((2,), ahead)
    module.target.action = lambda *_: None
    steps = {"next_features": None, "next_state": None, "reached": torch.tensor([True, False])}
    assert module.critic_target(steps).tolist() == pytest.approx(expected)


def test_a_fallen_robot_reaches_nothing():
    module = L3P().initialise(task=MazeTask(robot="point"))
    module.robot.has_fallen = lambda observation: observation[:, :1] > 0
    state = {"observation": torch.eye(3, 4), "achieved_goal": torch.zeros(3, 2)}
    goals = torch.tensor([[0.1, 0], [0.1, 0], [0.3, 0]])
    steps = TensorDict(state | {"next": state, "desired_goal": goals, "action": goals}, [3])
    assert module.prepared(steps)["reached"].tolist() == [False, True, False]


def test_the_latent_loss_by_hand():
    module = L3P().initialise(task=MazeTask(robot="point"))
    module.model.encode = lambda goal: 2 * goal
    module.model.decode = lambda code: code / 2 + 0.25  # a quarter of this maze's cell
    module.model.steps_between = lambda start, goal: 10 * goal[..., 0]
    # The codes are 4 x 5 apart, and V is 10 one way and 0 the other.
    assert module.latent_loss(torch.tensor([[[0.0, 0]], [[1, 2]]])) == 1 + (20 - 5) ** 2


def test_an_agent_has_mirages_interfaces(l3p_run, capsys):
    graph = mirage_tl.load_graph(l3p_run)
    assert (graph.x.shape, graph.pos.shape) == ((6, 16), (6, 2))
    assert graph.validate()
    assert len(graph.edge_weight) == len(graph.imagined) == graph.num_edges

    env = mirage_tl.make_env(robot="point", num_envs=3, seed=0)
    agent = mirage_tl.load(l3p_run, env.device)
    planner = mirage_tl.transforms.Planner.from_run(l3p_run)
    rollout = env.append_transform(planner).rollout(8, agent.actor).cpu()
    assert rollout["subgoal_latent"].shape == (3, 8, 16)
    for step in rollout[0].unbind(0):
        assert agent.act(step.numpy()) == pytest.approx(step["action"].numpy(), abs=1e-5)

    assert main(["eval", str(l3p_run), "--backend", "gymnasium", "--episodes", "2"]) == 0
    assert "ended at it" in capsys.readouterr().out


def test_it_learns_to_reach_goals_and_that_far_ones_take_longer():
    settings = ["l3p.steps=25600", "l3p.episode_steps=50", "l3p.num_envs=128", "l3p.hidden=[48,48]"]
    settings += ["l3p.batch_size=128", "l3p.learning_rate=4e-3", "l3p.target_rate=0.1"]
    settings += ["l3p.landmarks=8", "l3p.extras=0", "l3p.waves=0", "env.episode_steps=100"]
    settings += ['env.maze=["#####","#...#","#####"]', "evaluation.episodes=32", *QUICK[-2:]]
    assert main(["run", "l3p-pointmaze", *settings, "--out", "run"]) == 0
    assert json.loads(Path("run/metrics.json").read_text())["success"] > 0.9
    start, *ends = torch.tensor([[-1.0, 0], [-0.8, 0], [0, 0], [1, 0]])
    near, middle, far = Run.open("run").get("l3p").model.steps_between(start, torch.stack(ends))
    assert near < middle < far


def test_a_resumed_run_has_its_replay_buffer_and_landmarks(monkeypatch):
    seen, step = [], L3P.training_step

    def interrupted_once(self, batch):
        seen.append((self.batches_done, len(self.replay), bool(self.placed)))
        if len(seen) == 4:
            raise OSError("interrupted")
        step(self, batch)

    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", -math.inf)
    monkeypatch.setattr(L3P, "training_step", interrupted_once)
    command = ["run", "l3p-pointmaze", *QUICK, "--out", "run"]
    assert (main(command), main(command)) == (1, 0)
    assert seen == [(0, 0, False), (1, 84, False), (2, 168, False), *[(3, 252, True)] * 2]


@pytest.mark.parametrize(
    "arguments",
    [
        ["l3p-pointmaze-large", "planner.source=none"],
        ["l3p-antmaze", "l3p.frame=world", "planner.cutoff=null", "planner.mode=lookahead"],
        ["l3p-fetch"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_each_preset_runs(arguments):
    assert main(["run", *arguments, *QUICK, "--out", "run"]) == 0
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["env_steps"], list(metrics["stage_seconds"])) == (320, ["l3p", "evaluation"])


def test_landmarks_guide_ppo_and_leave_its_actor_alone():
    policy = ["policy.steps=64", "policy.num_envs=4", "policy.batch_size=32"]
    assert main(["run", "landmarks", *QUICK, *policy, "--out", "run"]) == 0
    agent = mirage_tl.load("run")
    assert agent.actor.in_keys == ["body_state"]
    assert isinstance(agent.make_transforms()[0], mirage_tl.transforms.LandmarkPlanner)
    shipped = mirage_tl.load("umaze").actor.module
    torch.testing.assert_close(
        Run.open("run").get("l3p").model.control.actor.state_dict(), shipped.state_dict()
    )


def test_fit_starts_from_a_preset_and_leaves_an_agent(capsys):
    command = ["--config", str(CONFIGS / "l3p.yaml"), "--trainer.enable_progress_bar=false"]
    command += [f"--model.{each[4:]}" for each in TINY if each.startswith("l3p.")]
    fit = ["fit", *command, "--trainer.limit_val_batches=0", "--data.path"]
    assert main([*fit, "l3p-pointmaze"]) == 0
    assert mirage_tl.load_graph("lightning_logs/version_0/run").num_nodes == 6
    assert main([*fit, "umaze"]) == 2
    assert "does not use L3P" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("l3p-pointmaze", "planner.source=graph", "needs planner.source=landmarks or none"),
        ("l3p-pointmaze", "planner.mode=threshold", "mode is commit or lookahead"),
        ("landmarks", f"data={STORED}", "learns online"),
        ("l3p-pointmaze", "l3p.landmarks=250", "at most 256"),
        ("l3p-pointmaze", "l3p.buffer=100", "buffer must hold"),
        ("l3p-fetch", "evaluation.apart=0.5", "needs a maze"),
        ("landmarks", "policy.subgoal=latent", "raw inputs"),
    ],
)
def test_settings_that_cannot_work_are_refused(preset, override, message):
    with pytest.raises(InputError, match=message):
        Pipeline(Path("run"), load_config(preset, [override])).check()


def test_far_pairs_are_far_along_the_floor():
    maze = Maze.of("umaze")  # its floor cells are numbered 0 1 2 / 3 / 4 5 6
    assert maze.far_pairs(1).tolist() == [[0, 4], [4, 0]]
    assert maze.far_pairs(0.8).tolist() == [[0, 4], [0, 5], [1, 4], [4, 0], [4, 1], [5, 0]]
    assert len(maze.far_pairs(0)) == 7 * 6


def test_one_goal_pays_once_and_stays_here_and_in_the_reference_environment():
    task = MazeTask(robot="point", maze=("#####", "#...#", "#####"), episode_steps=300)

    def steer(seen):
        return seen["desired_goal"] - seen["achieved_goal"] - seen["observation"][..., 2:] / 3

    env = task.env(8, "cpu", seed=0, apart=1.0)
    rollout = env.rollout(300, lambda td: td.set("action", steer(td).clamp(-1, 1)))
    assert (rollout["next", "reward"].sum(1) == 1).all()
    assert (rollout["desired_goal"] == rollout["desired_goal"][:, :1]).all()
    assert ((rollout["desired_goal"] - rollout["achieved_goal"])[:, 0, 0].abs() >= 1.5).all()

    reference, rewards = make_reference_env(task, apart=1.0), 0
    seen = first = reference.reset(seed=0)[0]
    for _ in range(300):
        seen, reward, *_ = reference.step(steer(seen))
        rewards += reward
    assert rewards == 1
    assert abs(first["desired_goal"] - first["achieved_goal"])[0] >= 1.5
    assert seen["achieved_goal"] == pytest.approx(first["desired_goal"], abs=0.1)


def test_the_mended_fetch_can_pick_and_place():
    mend_joint_access()
    env = gymnasium.make("gymnasium_robotics:FetchPickAndPlace-v4")
    seen = env.reset(seed=1)[0]
    for step in range(50):
        to_block = seen["observation"][6:9] + np.array([0, 0, 0.06 * (step < 10)])
        move = to_block if step < 22 else seen["desired_goal"] - seen["achieved_goal"]
        seen, *_, info = env.step(np.clip([*15 * move, 1 if step < 18 else -1], -1, 1))
    assert info["is_success"]
