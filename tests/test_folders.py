import shutil
from pathlib import Path

import pytest

from mirage_tl.cli import main
from mirage_tl.maze.task import MazeTask
from mirage_tl.runs import versions
from mirage_tl.runs.config import STAGES, load_config, to_yaml
from mirage_tl.runs.run import Run

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("preset", "change", "rerun"),
    [
        ("umaze", "evaluation.episodes=3", ""),
        ("umaze", "trainer.enable_progress_bar=false", ""),
        ("umaze", "trainer.accelerator=cpu", ""),
        ("umaze", "trainer.callbacks+=ModelCheckpoint", ""),
        ("umaze", "trainer.callbacks+=EarlyStopping", None),
        ("umaze", "feedback.rounds=9", "feedback"),
        ("umaze", "planner.lookahead=1", "policy feedback"),
        ("umaze", "forward.steps=9", "forward imagination policy feedback"),
        ("umaze", "graph.nodes=9", "graph inverse strides imagination policy feedback"),
        ("umaze", "imagination.forward=false", "imagination policy feedback"),
        ("rs-rsg-rg-motion", "graph.exposure_cost=1", "policy"),
        ("landmarks", "l3p.landmarks=9", "l3p policy"),
        ("umaze", "seed=1", None),
        ("umaze", "env.maze=medium", None),
        ("umaze", "trainer.precision=bf16-mixed", None),
    ],
)
def test_which_stages_a_change_affects(preset, change, rerun):
    old, new = (Run(Path(), load_config(preset, changes)) for changes in ([], [change]))
    stages = [stage for stage in STAGES if stage in new.closure(*new.targets)]
    expected = stages if rerun is None else rerun.split()
    assert [stage for stage in stages if old.key(stage) != new.key(stage)] == expected


def key(*overrides):
    return Run(Path(), load_config("smoke", overrides)).key()


def rewrite(artifact, path):
    artifact.tensors = {name: values.flip(0) for name, values in artifact.tensors.items()}
    artifact.save(path)


def test_a_key_follows_the_contents_of_a_robots_file():
    robot = Path(shutil.copy(ROOT / "examples/puck.xml", "puck.xml"))
    before = key("env.robot={mjcf: puck.xml}")
    robot.write_text(robot.read_text().replace("</worldbody>", "<site/></worldbody>"))
    assert key("env.robot={mjcf: puck.xml}") != before


def test_a_key_follows_the_contents_of_a_mazes_file():
    Path("maze.txt").write_text("#####\n#...#\n#####")
    before = key("env.maze=maze.txt")
    Path("maze.txt").write_text("######\n#....#\n######")
    assert key("env.maze=maze.txt") != before


def test_a_key_follows_the_policy_that_the_explorer_starts_from(run_copy):
    before = key("explorer.start_from=copy")
    rewrite(Run.open(run_copy).artifact("policy"), run_copy / "policy.pt")
    assert key("explorer.start_from=copy") != before


def test_a_key_follows_the_data_and_what_is_made_of_it(run_copy):
    before = key("data=copy")
    assert key("data=copy", "graph.even=true") != key("data=copy", "graph.even=false")
    data = Run.open(run_copy).artifact("trajectories")
    data.tensors["action"] = data.tensors["action"] / 2
    data.save(run_copy / "trajectories.pt")
    assert key("data=copy") != before


def test_a_stage_is_not_shared_across_versions_of_the_code(tiny_command, monkeypatch, capsys):
    assert main([*tiny_command, "--until=explorer"]) == 0
    monkeypatch.setattr(versions, "package_version", lambda: "later")
    assert main([*tiny_command, "--until=explorer"]) == 0
    assert len(list(Path("lightning_logs").glob("smoke-*/explorer.pt"))) == 2
    assert "Reusing" not in capsys.readouterr().err


def test_a_saved_config_in_another_maze_derives_what_the_preset_does():
    Path("saved.yaml").write_text(to_yaml(load_config("umaze")))
    saved, preset = (
        Run(Path(), load_config(source, ["env.maze=ogbench-giant"]))
        for source in ("saved.yaml", "umaze")
    )
    assert saved.part("task").robot == "ogbench-ant"
    assert saved.part("graph").nodes > Run(Path(), load_config("saved.yaml")).part("graph").nodes
    assert saved.key() == preset.key()


def test_an_offline_recipe_cannot_step_a_simulator(tiny_run, monkeypatch, capsys):
    def make_env(*_, **__):
        raise OSError("a simulator was made")

    monkeypatch.setattr(MazeTask, "make_env", make_env)
    for command in (["offline"], ["offline", "--recipe=smoke"], ["smoke", "--recipe=offline"]):
        assert main(["run", *command]) == 2
        assert "simulator was made" not in capsys.readouterr().err
    steps = [f"{each}.steps=2" for each in ("encoder", "forward", "inverse", "strides", "policy")]
    command = ["run", "offline", "--data", str(tiny_run), "graph.nodes=50", *steps, "--out=run"]
    assert main([*command, "--until=policy"]) == 0
    assert Run.open("run").artifact("policy").env_steps == 0


def test_a_changed_command_on_an_old_folder_does_nothing_the_second_time():
    shutil.copytree(ROOT / "tests/stored/format-1", "old")
    Path("first.yaml").write_text(Path("old/config.yaml").read_text())
    command = ["run", "first.yaml", "policy.gamma=0.5", "--out=old"]
    assert main(command) == 0
    before = {path: path.stat().st_mtime_ns for path in Path("old").rglob("[!.]*")}
    assert Path("old/earlier/1/encoder.pt").is_file()
    assert main(command) == 0
    assert {path: path.stat().st_mtime_ns for path in Path("old").rglob("[!.]*")} == before
