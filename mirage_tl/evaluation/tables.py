"""A study's results: their stored form, their table and their learning curves."""

import json
import math
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mirage_tl.files import SIGNATURE, write_picture, write_text
from mirage_tl.parts.values import Record

Kind = Literal["goals", "graph", "success"]

_CURVE_POINTS = 20
_CURVES = {
    "goals in 1000 training steps": ("train/env_steps", "goals_per_1000_steps"),
    "success in validation": ("val/env_steps", "val/success"),
}
_GRAPH_SCORES = ("precision", "strict_precision", "recall", "connected")
_INTERVAL = (
    "Goals an episode, with a 95% Student interval over the seeds, or over the episodes where"
)


class Outcome(Record):
    metrics: dict[str, Any]
    curve: list[tuple[int, float]]
    """The policy's environment steps, and its goals in 1000 of them while it trained. For L3P's
    own actor, its steps and its success in validation."""


class Row(Record):
    config: str
    """The run's key, with its seed taken as 0."""
    published: float | None
    seeds: dict[int, Outcome]


class Results(Record):
    title: str
    rows: dict[str, Row]

    def to_json(self) -> str:
        """Indented, with each curve on one line."""
        text = json.dumps(self.model_dump(mode="json"), indent=1)
        curve = re.compile(r"(?<=\"curve\": )\[[][\s\d.,e+-]*\]")
        return curve.sub(lambda found: "".join(found[0].split()), text) + "\n"


class Curve(NamedTuple):
    """A quantity against environment steps."""

    quantity: str
    points: list[tuple[int, float]]


def learning_curve(logs: Path) -> Curve:
    """From an actor's logs, averaged over equal stretches. After a resume, later values count."""
    events = EventAccumulator(str(logs), {"scalars": 0})
    logged = set(events.Reload().Tags()["scalars"]) if logs.is_dir() else set()
    found = [(quantity, tags) for quantity, tags in _CURVES.items() if set(tags) <= logged]
    if not found:
        return Curve("", [])
    quantity, tags = found[0]
    steps, goals = ([event.value for event in events.Scalars(tag)] for tag in tags)
    points = np.array(sorted(dict(zip(steps, goals, strict=True)).items()))
    parts = np.array_split(points, min(_CURVE_POINTS, len(points)))
    means = ((float(part[:, 0].mean()), float(part[:, 1].mean())) for part in parts)
    return Curve(quantity, [(round(step), round(value, 3)) for step, value in means])


def interval(row: Row) -> tuple[float, float]:
    """The mean goals, and half of its 95% Student interval: over seeds, or one seed's episodes."""
    scores = [outcome.metrics for outcome in row.seeds.values()]
    means = np.array([score["goals_mean"] for score in scores])
    if len(scores) > 1:
        count, spread = len(means), means.std(ddof=1)
    else:
        count, spread = scores[0]["episodes"], scores[0]["goals_std"]
    return float(means.mean()), half_interval(spread, count)


def half_interval(deviation: float, count: int) -> float:
    return float(stats.t.ppf(0.975, count - 1) * deviation / math.sqrt(count))


def success_interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's, at 95%."""
    return stats.binomtest(round(share * count), count).proportion_ci(method="wilson")


def write_tables(results: Results, path: Path, kind: Kind = "goals") -> None:
    """Writes the table and, except with `graph`, the curves beside the results' own file."""
    header = ["", "goals", "each seed"]
    if kind == "graph":
        header += ["imagined edges", *(name.replace("_", " ") for name in _GRAPH_SCORES)]
        rows = [_cells(label, row)[:3] + _graph_cells(row) for label, row in results.rows.items()]
        notes = [
            _INTERVAL,
            "there is one seed. The graph's scores are means, with each seed's where they differ.",
        ]
    elif kind == "success":
        header = ["", "reached the goal", "ended at it", "steps"]
        rows = [_success_cells(label, row) for label, row in results.rows.items()]
        _draw_curves(results, picture := path.with_suffix(".png"), "success in validation")
        notes = ["Shares of episodes, for each seed.", "", f"![Success]({quote(picture.name)})"]
    else:
        published = any(row.published is not None for row in results.rows.values())
        header += ["success rate", "ended fallen", "steps"] + ["the paper's goals"] * published
        rows = [_cells(label, row)[: len(header)] for label, row in results.rows.items()]
        notes = [
            _INTERVAL,
            "there is one seed. Steps are all that a run takes, exploring included.",
        ]
        if any(each.curve for row in results.rows.values() for each in row.seeds.values()):
            picture = path.with_suffix(".png")
            _draw_curves(results, picture, "goals in 1000 training steps")
            notes += ["", f"![Goals while training]({quote(picture.name)})"]
    table = [header, ["---"] * len(header), *rows]
    lines = [
        f"# {_as_text(results.title)}",
        "",
        *(f"| {' | '.join(cells)} |" for cells in table),
        "",
        *notes,
        "",
        f"<!-- {SIGNATURE} -->",
    ]
    write_text(path.with_suffix(".md"), "\n".join(lines) + "\n")


def _cells(label: str, row: Row) -> list[str]:
    def mean(name: str) -> float:
        return float(np.mean([outcome.metrics[name] for outcome in row.seeds.values()]))

    goals, error = interval(row)
    style = ".2f" if goals >= 1 else ".3f"
    seeds = (f"{seed}: {each.metrics['goals_mean']:{style}}" for seed, each in row.seeds.items())
    return [
        _as_text(label),
        f"{goals:{style}} ± {error:{style}}",
        ", ".join(seeds),
        f"{mean('any_goal'):.1%}",
        f"{mean('fallen'):.1%}" if all("fallen" in s.metrics for s in row.seeds.values()) else "",
        f"{mean('env_steps') / 1e6:.2f}M",
        "" if row.published is None else f"{row.published:g}",
    ]


def _success_cells(label: str, row: Row) -> list[str]:
    scores = {seed: outcome.metrics for seed, outcome in row.seeds.items()}
    shares = (
        ", ".join(f"{seed}: {score[name]:.1%}" for seed, score in scores.items() if name in score)
        for name in ("success", "ended_at_goal")
    )
    steps = np.mean([score["env_steps"] for score in scores.values()])
    return [_as_text(label), *shares, f"{steps / 1e6:.2f}M"]


def _graph_cells(row: Row) -> list[str]:
    def cell(name: str, scale: float, unit: str) -> str:
        values = [each.metrics.get("graph", {}).get(name) for each in row.seeds.values()]
        if not (known := [scale * value for value in values if value is not None]):
            return ""
        seeds = ", ".join("-" if value is None else f"{scale * value:.0f}" for value in values)
        return f"{np.mean(known):.{len(unit)}f}{unit}" + f" ({seeds})" * (len(set(values)) > 1)

    return [cell("imagined_edges", 1, ""), *(cell(name, 100, "%") for name in _GRAPH_SCORES)]


def _as_text(words: str) -> str:
    """Markdown that shows these words as they are."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(words.split()))


def _draw_curves(results: Results, path: Path, quantity: str) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    lines = {}
    for number, (label, row) in enumerate(results.rows.items()):
        curves = [np.array(each.curve).T for each in row.seeds.values() if each.curve]
        if not curves:
            continue
        steps, colour = curves[0][0], f"C{number}"
        goals = np.array([np.interp(steps, *curve) for curve in curves])
        style = "-" if number < 10 else "--"  # there are ten colours
        (lines[label],) = axes.plot(steps / 1e6, goals.mean(0), style, color=colour)
        axes.fill_between(steps / 1e6, goals.min(0), goals.max(0), color=colour, alpha=0.15, lw=0)
    axes.set_xlabel("the policy's steps (millions)")
    axes.set_ylabel(f"{quantity}: mean and range of seeds")
    legend = figure.legend(lines.values(), lines.keys(), loc="outside right upper", fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    write_picture(path, figure, dpi=90)
