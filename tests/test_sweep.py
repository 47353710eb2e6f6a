import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from mirage_tl.cli import main
from mirage_tl.evaluation.tables import Outcome, Results, Row, interval, write_tables
from mirage_tl.runs import pipeline, sweep
from mirage_tl.runs.config import STAGES, load_config, to_yaml
from mirage_tl.runs.folders import default_folder
from mirage_tl.runs.run import Run
from mirage_tl.runs.sweep import Study

STUDY = """title: Two planners
seeds: [0]
overrides: [trainer.log_every_n_steps=1]
runs:
  near: {config: smoke, published: 0.5}
  far: {config: my far.yaml}
"""


def row(*means, episodes=4, std=0.0):
    fixed = {"goals_std": std, "episodes": episodes, "any_goal": 1, "fallen": 0, "env_steps": 3e6}
    seeds = {
        seed: Outcome(metrics={"goals_mean": mean, **fixed}, curve=[(1, 0), (2, mean)])
        for seed, mean in enumerate(means)
    }
    return Row(config="", published=None, seeds=seeds)


def test_intervals_by_hand():
    assert interval(row(1, 2, 3)) == pytest.approx((2, 4.3027 / 3**0.5), rel=1e-4)
    assert interval(row(5, episodes=4, std=2)) == pytest.approx((5, 3.1824), rel=1e-4)


def test_a_label_stays_text_in_the_table_and_the_picture():
    results = Results(title="<b>", rows={"a|b <i> $\\x$": row(1, 2, 3)})
    write_tables(results, Path("my table.json"))
    text = Path("my table.md").read_text()
    assert "# \\<b\\>" in text
    assert r"| a\|b \<i\> \$\\x\$ | 2.00 ± 2.48 | 0: 1.00, 1: 2.00, 2: 3.00 | 100.0% |" in text
    assert Path("my table.png").read_bytes().startswith(b"\x89PNG")
    assert Results.model_validate_json(results.to_json()) == results


@pytest.mark.slow
def test_a_sweep_shares_stages_resumes_and_matches_lone_runs(
    tiny_command, tiny_run, monkeypatch, capsys
):
    Path("studies").mkdir()
    Path("studies/two.yaml").write_text(STUDY)
    Path("studies/my far.yaml").write_text("recipe: smoke\nplanner: {lookahead: 3}\n")
    trained, train = [], pipeline.train
    monkeypatch.setattr(pipeline, "train", lambda *given: (trained.append(given[2]), train(*given)))
    command = ["sweep", "studies/two.yaml", *tiny_command[2:]]

    def stored():
        return json.loads(Path("docs/results/two.json").read_text())["rows"]

    assert main(command) == 0
    assert sorted(trained) == sorted(
        [*{*trained, "explorer", "encoder", "forward", "policy"}, "policy"]
    )
    (near,) = Path("lightning_logs").glob("smoke-seed0-*")
    repeats = not torch.cuda.is_available()
    for stage in filter(Run.open(tiny_run).has, STAGES) if repeats else []:
        assert (
            Run.open(near).artifact(stage).fingerprint
            == Run.open(tiny_run).artifact(stage).fingerprint
        )
    first = stored()
    assert [step for step, _ in first["far"]["seeds"]["0"]["curve"]] == [128, 256, 384, 512]
    assert "| near | 0.000 ± 0.000 | 0: 0.000 |" in Path("docs/results/two.md").read_text()

    # The results alone are enough to go on from, and a run in use is left to its process.
    shutil.move("lightning_logs", "earlier")
    trained.clear()
    config = load_config("smoke", ["trainer.log_every_n_steps=1", *tiny_command[2:], "seed=1"])
    busy = default_folder("smoke", Run(Path(), config))
    busy.mkdir(parents=True)
    with FileLock(busy / ".lock"):
        assert main([*command, "--seeds", "0", "1"]) == 0
    assert "near, seed 1: another process" in capsys.readouterr().out
    assert trained.count("policy") == 1
    assert stored()["near"] == first["near"]
    assert list(stored()["far"]["seeds"]) == ["0", "1"]

    assert main([*command, "policy.epochs=1"]) == 0  # seeds of two configs are never pooled
    assert list(stored()["far"]["seeds"]) == ["0"]


@pytest.mark.parametrize("name", sweep.STUDIES)
def test_every_shipped_study_is_valid(name):
    _, study = sweep.load_study([name])
    configs = [
        to_yaml(load_config(entry.config, [*study.overrides, *entry.overrides]))
        for entry in study.runs.values()
    ]
    assert len(set(configs)) == len(study.runs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a study"),
        (["table-tund"], "did you mean table-tuned"),
        (["smoke", "smok"], "did you mean smoke"),
        (["smoke", "rs-rg", "view.size=4"], "rs-rg: view.size"),
        (["smoke", "--seeds", "-1"], "seeds.0=-1"),
        (["smoke", "seed=3"], "--seeds"),
        (["smoke", "--results", "README.md"], ".json"),
        (["smoke", "--results", "mine.json"], "holds no sweep's results"),
        (["smoke", "--results", "notes.json"], "notes.md is not a file that mirage-tl wrote"),
        (["smoke", "--results", "photo.json"], "photo.png is not a file that mirage-tl wrote"),
        (["typo.yaml"], "unknown setting runs.a.overides: did you mean overrides"),
    ],
)
def test_bad_input_is_named_before_anything_runs(arguments, message, capsys):
    Path("mine.json").write_text('{"0": 1}')
    Path("typo.yaml").write_text("title: t\nruns: {a: {config: smoke, overides: []}}")
    for name in ("notes.md", "photo.png"):
        Path(name).write_text("mine")
    before = set(Path().iterdir())
    assert main(["sweep", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert set(Path().iterdir()) == before


def test_conditions_repeat_every_run_and_their_overrides_come_between():
    runs = {"a": {"config": "smoke"}, "b": {"config": "smoke", "overrides": ["own"]}}
    study = Study(title="", overrides=["all"], conditions={"X": ["x"], "Y": []}, runs=runs)
    assert {label: entry.overrides for label, entry in study.entries().items()} == {
        "X: a": ["all", "x"],
        "X: b": ["all", "x", "own"],
        "Y: a": ["all"],
        "Y: b": ["all", "own"],
    }


def test_a_graph_table_gives_each_seed_where_they_differ():
    scores = ("goals_mean", "any_goal", "fallen", "env_steps")

    def outcome(edges, precision):
        graph = {"imagined_edges": edges, "precision": precision, "recall": None, "connected": 1.0}
        return Outcome(metrics=dict.fromkeys(scores, 2.0) | {"graph": graph}, curve=[])

    seeds = {0: outcome(4, 0.5), 1: outcome(0, None), 2: outcome(8, 1.0)}
    results = Results(title="T", rows={"r": Row(config="", published=None, seeds=seeds)})
    write_tables(results, Path("t.json"), "graph")
    assert "| 4 (4, 0, 8) | 75.0% (50, -, 100) |  |  | 100.0% |" in Path("t.md").read_text()
