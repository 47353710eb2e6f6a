from pathlib import Path

import pytest

from mirage_tl.folders import unaffected
from mirage_tl.presets import load_config
from mirage_tl.runs import Run, needed_stages


@pytest.mark.parametrize(
    ("preset", "change", "rerun"),
    [
        ("umaze", "evaluation.episodes=3", ""),
        ("umaze", "trainer.enable_progress_bar=false", ""),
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
    kept, stages = unaffected(old, new), needed_stages(new.config)
    expected = stages if rerun is None else rerun.split()
    assert [stage for stage in stages if stage not in kept] == expected
