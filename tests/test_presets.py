from pathlib import Path

import pytest

from mirage_tl.errors import InputError
from mirage_tl.runs.config import PRESETS, load_config, to_yaml
from mirage_tl.runs.pipeline import Pipeline
from mirage_tl.runs.run import SHIPPED, Run

CLEAN = "seed: 3\ngraph:\n  nodes: 50\npolicy:\n  learning_rate: 1e-4\n"


def saved(text, encoding="utf-8"):
    path = Path("my config.yaml")
    path.write_bytes(text.encode(encoding))
    return path


def checked(source, *overrides):
    run = Pipeline(Path("run"), load_config(source, overrides))
    run.check()
    return run


def test_the_default_preset_is_the_defaults():
    assert load_config("umaze") == load_config(saved("graph: {}"))


@pytest.mark.parametrize("name", sorted(each.name for each in SHIPPED.iterdir()))
def test_a_shipped_agent_has_its_presets_settings(name):
    stored = Run.open(name)
    preset = load_config(name, [f"seed={stored.seed}"])
    assert load_config(stored.folder / "config.yaml") == preset


def test_overrides_win_and_reach_interpolations():
    path = saved("explorer: {hidden: [8]}\npolicy:\n  hidden: ${explorer.hidden}\n")
    config = load_config(path, ["explorer.hidden=[4,4]", "policy.steps=2e6"])
    assert (config["policy"]["hidden"], config["policy"]["steps"]) == ([4, 4], 2_000_000)


def test_a_saved_config_reads_back_the_same():
    config = load_config("smoke", ['env.maze=["####","#..#","####"]'])
    config["data"] = "runs/${odd} é: #1"
    assert load_config(saved(to_yaml(config))) == config


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(CLEAN.replace("\n", "\r\n"), "utf-8"), (CLEAN, "utf-8-sig"), (CLEAN + "\n \n", "utf-8")],
)
def test_files_as_editors_save_them(text, encoding):
    config = load_config(saved(text, encoding))
    assert (config["seed"], config["graph"]["nodes"]) == (3, 50)
    assert config["policy"]["learning_rate"] == 1e-4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("graph.node=5", "unknown setting graph.node: did you mean nodes"),
        ("polcy.steps=5", "did you mean policy"),
        ("graph=5", "graph is a group of settings"),
        ("graph.nodes=-1", "graph.nodes=-1"),
        ("graph.nodes=100000", "4096"),
        ("graph.nodes=2.5", "graph.nodes=2.5"),
        ("graph.nodes=yes", "expected a number"),
        ("policy.gamma=1.5", "policy.gamma=1.5"),
        ("encoder.learning_rate=.nan", "finite"),
        ("planner.mode=astar", "unknown mode astar: choose from auto, commit"),
        ("policy.batch_size=100000", "more than a rollout holds"),
        ("policy.hidden=[64]", "differs from explorer.hidden"),
        ("collect.steps=1", "more than the 256 states"),
        ("forward.horizon=500", "longer than an episode"),
        ("env.maze=larg", "did you mean large"),
        ("policy.num_envs=1e9", "131072"),
        ("collect.steps=1e6", "at most 20000000"),
        ("seed=-1", "seed=-1"),
        ("recipe=papr", "did you mean paper"),
        ("planner.source=none", "gives no subgoal"),
        ("policy.subgoal=none", "could not know its task"),
        ("policy={subgoal: none, goal: raw}", "never see the plan"),
        ("policy.readout=true", "must all be latent"),
        ("policy={readout: true, state: latent, subgoal: latent, goal: latent}", "position_weight"),
        ("policy.end_to_end=true", "needs a latent state or goal"),
        ("imagination.cut_into=401", "more than graph.nodes"),
        ("policy.hidden=[1,", r"policy.hidden=\[1,"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        checked("umaze", override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "duplicate key seed"),
        ("graph:\n\tnodes: 5\n", "line 2"),
        ("- 1\n", "not a list"),
        ("", "no settings"),
        ("seed: ${nowhere}\n", "nowhere"),
        ("seed: !!python/object/apply:os.getpid []\n", "constructor"),
        ("#" * 200_000, "at most 100000 bytes"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(text, message):
    with pytest.raises(InputError, match=f"(?s)my config.yaml.*{message}"):
        load_config(saved(text))


def test_a_missing_file_or_preset_is_named():
    with pytest.raises(InputError, match="did you mean smoke"):
        load_config("smok")
    with pytest.raises(InputError, match=r"gone\.yaml: no such config file"):
        load_config("gone.yaml")


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_reads_back_the_same(name):
    config = load_config(name)
    assert load_config(saved(to_yaml(config))) == config


def test_a_file_goes_over_its_recipe_and_an_override_can_swap_the_recipe():
    config = load_config(saved("recipe: ls-lg\npolicy: {epochs: 7}\n"))
    assert (config["policy"]["epochs"], config["policy"]["state"]) == (7, "latent")
    assert config["explorer"] == load_config("tuned")["explorer"]
    swapped = load_config("ls-lg", ["recipe=paper"])
    assert (swapped["policy"]["state"], swapped["planner"]["source"]) == ("latent", "none")
    assert swapped["explorer"] == load_config("umaze")["explorer"]
    assert load_config("rs-lsg-lg-inverse", ["recipe=paper"]) == load_config("paper")


def test_the_paper_recipe_has_the_papers_budget_and_minibatches():
    policy = checked("paper").part("policy")
    assert policy.steps == 100_000_000
    assert policy.num_envs * policy.rollout_steps == 32 * policy.batch_size


def test_the_source_of_subgoals_chooses_the_bridge():
    needs = checked("paper", "planner.source=forward").needs("planner")
    assert ("forward" in needs, "inverse" in needs) == (True, False)


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("rs-rg", "view.size=8", "hides the goal's position"),
        ("rs-rsg-rg-motion", "view.size=8", "hides the goal's position"),
        ("ls-lg", "stages=[trajectories,encoder,policy]", "needs an explorer"),
    ],
)
def test_options_that_do_not_fit_a_row_are_refused(preset, override, message):
    with pytest.raises(InputError, match=message):
        checked(preset, override)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["rs-rg"], "explorer policy"),
        (["rs-rg", "recipe=paper-scaled"], "policy"),
        (["ls-lg"], "explorer trajectories encoder policy"),
        (["l3p-pointmaze"], "l3p"),
        (["controls"], "explorer trajectories encoder graph imagination policy feedback"),
    ],
)
def test_a_recipe_needs_only_what_its_agent_uses(arguments, expected):
    run = checked(*arguments)
    assert set(filter(run.is_stored, run.closure(*run.targets))) == set(expected.split())
