"""Every row of the paper's table, and the options around them, at a token size."""

import numpy as np
import pytest
import torch
from torchrl.envs import TransformedEnv

import mirage_tl
from mirage_tl.cli import main
from mirage_tl.errors import InputError
from mirage_tl.evaluation.score import Evaluation
from mirage_tl.maze.reference import make_reference_env
from mirage_tl.maze.task import MazeTask
from mirage_tl.runs.run import Run

LATENTS = ["subgoal_latent", "goal_latent"]
# For each row, what its actor sees after its state.
ROWS = {
    "rs-rg": ["desired_goal"],
    "rs-lg": ["goal_latent"],
    "ls-lg": ["goal_latent"],
    "rs-rsg-rg-motion": ["subgoal", "desired_goal"],
    **{
        f"{state}-lsg-lg-{source}": LATENTS
        for state in ("rs", "ls")
        for source in ("motion", "forward", "inverse")
    },
}


@pytest.fixture(scope="module")
def common_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("variants")


@pytest.fixture
def train(common_folder, tiny_command, monkeypatch):
    """Runs in one working folder, so that they share the stages that they have in common."""
    monkeypatch.chdir(common_folder)

    def train(preset, *overrides):
        return mirage_tl.run(preset, *tiny_command[2:], "policy.steps=256", *overrides)

    return train


def check_act_repeats_the_environments_commands(agent):
    forces = "contact_forces" in agent.actor.in_keys
    env = mirage_tl.make_env("umaze", 3, backend="mujoco", seed=0, contact_forces=forces)
    env = TransformedEnv(env, agent.make_transforms())
    for state in env.rollout(4, agent.actor).unbind(1):
        seen = state.numpy()
        if forces:
            seen["observation"] = np.hstack([seen["observation"], seen["contact_forces"]])
        np.testing.assert_allclose(agent.act(seen), env.transform.inv(state)["action"], atol=1e-5)


@pytest.mark.parametrize("recipe", ["tuned", pytest.param("paper-scaled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("row", ROWS)
def test_each_row_trains_and_sees_what_its_name_says(train, row, recipe):
    agent = mirage_tl.load(folder := train(row, f"recipe={recipe}"))
    raw = (
        ["body_state", "achieved_goal"] if recipe == "tuned" else ["observation", "contact_forces"]
    )
    expected = (raw if row.startswith("rs") else ["latent"]) + ROWS[row]
    if recipe == "tuned" and "subgoal" in expected:
        expected.remove("subgoal")  # it is in `body_state`
    assert agent.actor.in_keys == expected
    run = Run.open(folder)
    assert run.has("forward") == row.endswith("forward")
    assert run.has("inverse") == row.endswith("inverse")
    assert run.has("graph") == row.endswith(("forward", "inverse"))
    assert run.has("encoder") == (row != "rs-rg")
    check_act_repeats_the_environments_commands(agent)


def test_an_agent_that_sees_contact_forces_needs_the_105_values(train):
    agent = mirage_tl.load(train("rs-rg", "recipe=paper-scaled"))
    observation = make_reference_env(MazeTask()).reset(seed=0)[0]
    moved = observation | {"achieved_goal": observation["achieved_goal"] + 3}
    np.testing.assert_array_equal(agent.act(observation), agent.act(moved))  # it has no position
    with pytest.raises(InputError, match="105 wide, not 27"):
        agent.act(observation | {"observation": observation["observation"][:27]})


@pytest.mark.slow
def test_the_remedies_compose_with_end_to_end_training(train):
    remedies = ["novelty_bonus=0.1", "curriculum_share=0.5", "asymmetric_critic=true"]
    options = [f"policy.{each}" for each in (*remedies, "end_to_end=true", "refresh_every=1")]
    folder = train("ls-lsg-lg-inverse", "planner.source=graph", *options)
    original, agent = Run.open(folder), mirage_tl.load(folder)
    for stage in ("encoder", "forward", "inverse"):
        before, after = (run.tensors(stage) for run in (original, original.final()))
        assert any(not torch.equal(before[name], after[name]) for name in before), stage
    latents = agent.planner.graph.x
    assert not torch.equal(original.get("imagination").x, latents)
    assert torch.equal(mirage_tl.load_graph(folder).x, latents)
    assert torch.equal(mirage_tl.transforms.Planner.from_run(folder).graph.x, latents)
    check_act_repeats_the_environments_commands(agent)


def test_ppos_gradients_alone_move_the_encoder(train):
    terms = ("contrastive", "forward", "inverse", "reconstruction", "alignment", "position")
    silent = [f"encoder.{term}_weight=0" for term in terms]
    folder = train("ls-lg", *silent, "policy.imitation=0", "policy.end_to_end=true")
    before, after = (run.tensors("encoder") for run in (Run.open(folder), Run.open(folder).final()))
    assert not torch.equal(before["trunk.0.weight"], after["trunk.0.weight"])
    assert torch.equal(before["decoder.0.weight"], after["decoder.0.weight"])


def test_fit_and_validate_take_an_end_to_end_policy(train):
    folder = train("ls-lsg-lg-inverse")
    settings = {"state": "latent", "subgoal": "latent", "end_to_end": "true", "steps": 256}
    settings |= {"num_envs": 8, "batch_size": 64}
    common = ["--model", "mirage_tl.models.ppo.PPO", "--trainer.enable_progress_bar=false"]
    common += [f"--model.{key}={value}" for key, value in settings.items()]
    assert main(["fit", *common, f"--data.path={folder}"]) == 0
    fitted = "lightning_logs/version_0/run"
    assert mirage_tl.load(fitted).actor.in_keys == ["latent", "subgoal_latent"]
    assert not torch.equal(mirage_tl.load_graph(fitted).x, mirage_tl.load_graph(folder).x)
    assert main(["validate", *common, f"--data.path={fitted}"]) == 0


@pytest.mark.parametrize(
    "override",
    [
        "policy.frame=compass",
        "policy.frame=world",
        "policy.symmetry=false",
        "policy.gated=true",
        "graph.latents=none",
        "encoder.steps=0",
        "encoder.waves=8",
        "env.wall_thickness=0.3",
    ],
)
@pytest.mark.slow
def test_each_control_and_ablation_trains(train, override):
    check_act_repeats_the_environments_commands(mirage_tl.load(train("smoke", override)))


@pytest.mark.parametrize("latents", ["masked", "none"])
def test_with_a_view_every_subgoal_is_a_node_and_scores_repeat(train, latents):
    agent = mirage_tl.load(train("smoke", "view.size=16", f"graph.latents={latents}"))
    env = TransformedEnv(mirage_tl.make_env(num_envs=64, backend="mujoco"), agent.make_transforms())
    state = env.reset()
    state = env.transform(state.set("desired_goal", state["achieved_goal"] + 0.1))
    assert (state["subgoal"][:, None] == agent.planner.graph.pos).all(-1).any(-1).all()
    first, second = (
        Evaluation(episodes=2).play(agent, MazeTask(episode_steps=20), 0)["positions"]
        for _ in range(2)
    )
    assert torch.equal(first, second)


def test_a_read_out_actor_takes_latents_alone_and_leaves_the_decoder_frozen(train):
    agent = mirage_tl.load(folder := train("umaze-latent-readout"))
    assert agent.actor.in_keys == ["latent", *LATENTS]
    policy, encoder = (Run.open(folder).tensors(stage) for stage in ("policy", "encoder"))
    assert torch.equal(policy["decoding.decoder.0.weight"], encoder["decoder.0.weight"])
    check_act_repeats_the_environments_commands(agent)


def test_the_controls_keep_the_shipped_policy_unchanged(train):
    folder = train("controls", "explorer.steps=0", "policy.steps=0")
    ours, shipped = (Run.open(run).artifact("policy") for run in (folder, "umaze"))
    assert (ours.fingerprint, ours.env_steps) == (shipped.fingerprint, 0)
    with pytest.raises(InputError, match="does not have the explorer's inputs"):
        train("controls", "explorer.symmetry=false")


def test_runs_without_a_graph_say_so(train):
    folder = train("rs-rg")
    with pytest.raises(InputError, match=r"no graph: its planner\.source is none"):
        mirage_tl.load_graph(folder)
    with pytest.raises(InputError, match="no planner"):
        mirage_tl.transforms.Planner.from_run(folder)
