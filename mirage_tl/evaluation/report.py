"""One self-contained HTML page about a run, or about several side by side."""

import base64
import html
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from matplotlib.figure import Figure
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.evaluation.diagnosis import failures
from mirage_tl.evaluation.events import draw_plan, kind_rows
from mirage_tl.evaluation.tables import Curve, half_interval, success_interval
from mirage_tl.files import SIGNATURE, write_text
from mirage_tl.maze import plots
from mirage_tl.maze.grid import Maze
from mirage_tl.parts.values import flattened

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="generator" content="{signature}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem;
 color: #222; background: #fff; overflow-wrap: break-word }}
table {{ border-collapse: collapse; display: block; overflow-x: auto }}
th, td {{ padding: .3rem .8rem; border-bottom: 1px solid #ddd; text-align: left }}
.figures {{ display: grid; gap: 1rem;
 grid-template-columns: repeat(auto-fill, minmax(21rem, 1fr)) }}
figure {{ margin: 0 }} figcaption {{ color: #555; font-size: 90% }} img {{ max-width: 100% }}
pre {{ overflow-x: auto }}
</style>
<h1>{title}</h1>
{body}
</html>
"""
_HELD_OUT = {
    "outcome": "The forward model predicts the state after the event",
    "possible": "It judges that the event can happen there",
    "kind": "The inverse model names the event's kind, from a state a few events later",
}


class Subject(NamedTuple):
    """All that a report shows of one run."""

    name: str
    config: dict[str, Any]
    metrics: dict[str, Any]
    episodes: TensorDict | None
    graph: Data | None
    maze: Maze | None
    scale: float
    curve: Curve
    forward_errors: tuple[Tensor, Tensor] | None
    columns: slice = slice(2)  # of a flat observation, which lie in the maze
    events: dict[str, Tensor] | None = None


def write_report(path: Path, subjects: Sequence[Subject]) -> None:
    parts = ["<h2>Score</h2>", _scores(subjects), "<p>Intervals are 95%, over episodes.</p>"]
    if len(subjects) > 1:
        parts += ["<h2>Settings that differ</h2>", _differences(subjects)]
    parts += _curves(subjects)
    for number, subject in enumerate(subjects, start=1):
        parts += [
            f"<h2>{number}. {html.escape(subject.name)}</h2>",
            *_events(subject),
            f'<div class="figures">{"".join(_figures(subject))}</div>',
            "<details><summary>Every setting</summary>",
            f"<pre>{html.escape(yaml.safe_dump(subject.config, sort_keys=False))}</pre></details>",
        ]
    title = html.escape(" and ".join(subject.name for subject in subjects))
    write_text(path, _PAGE.format(signature=SIGNATURE, title=title, body="\n".join(parts)))


def _table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def _scores(subjects: Sequence[Subject]) -> str:
    header = [
        "run",
        "goals an episode",
        "success rate",
        "ended fallen",
        "episodes",
        "steps",
        "data",
    ]
    rows = []
    for number, (name, _, metrics, *_) in enumerate(subjects, start=1):
        if not (count := metrics["episodes"]):
            rows.append([f"{number}. {name}", "not scored"])
            continue
        low, high = success_interval(metrics["success"], count)
        rows.append(
            [
                f"{number}. {name}",
                f"{metrics['goals_mean']:.2f} ± {half_interval(metrics['goals_std'], count):.2f}",
                f"{metrics['success']:.1%} ({low:.1%} to {high:.1%})",
                f"{metrics['fallen']:.1%}" if "fallen" in metrics else "",
                count,
                f"{metrics['env_steps']:,}" if "env_steps" in metrics else "",
                metrics.get("data", ""),
            ]
        )
    return _table(header, rows)


def _differences(subjects: Sequence[Subject]) -> str:
    configs = [flattened(each.config) for each in subjects]
    keys = dict.fromkeys(key for config in configs for key in config)
    rows = [[key, *(config.get(key, "") for config in configs)] for key in keys]
    rows = [row for row in rows if any(value != row[1] for value in row[2:])]
    return _table(["", *range(1, len(configs) + 1)], rows) if rows else "<p>None.</p>"


def _events(subject: Subject) -> Iterator[str]:
    if subject.events is None or subject.graph is None:
        return
    header = ["kind", "what it does", "events in the data", "median steps"]
    yield "<h3>The events found</h3>" + _table(header, kind_rows(subject.events, subject.graph))
    if scores := subject.metrics.get("held_out"):
        rows = [[meaning, f"{scores[name]:.1%}"] for name, meaning in _HELD_OUT.items()]
        yield f"<h3>The world models, on {int(scores['events'])} held-out events</h3>"
        yield _table(["", "share"], rows)


def _image(figure: Figure, caption: str) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    source, text = base64.b64encode(png.getvalue()).decode(), html.escape(caption)
    return (
        f'<figure><img alt="{text}" src="data:image/png;base64,{source}">'
        f"<figcaption>{text}</figcaption></figure>"
    )


def _panel(width: float = 5.0, height: float = 4.6) -> Any:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots()


def _curves(subjects: Sequence[Subject]) -> Iterator[str]:
    """Runs that log different quantities have different axes."""
    for quantity in dict.fromkeys(each.curve.quantity for each in subjects):
        numbered = enumerate((each.curve for each in subjects), start=1)
        curves = {number: curve.points for number, curve in numbered if curve.quantity == quantity}
        if any(curves.values()):
            figure, axes = _panel(9, 3.2)
            for number in filter(curves.get, curves):
                axes.plot(*zip(*curves[number], strict=True), ".-", label=f"run {number}")
            axes.set(xlabel="environment steps", ylabel=quantity)
            axes.legend()
            yield "<h2>Learning</h2>" + _image(figure, f"The actor's {quantity}.")


def _figures(subject: Subject) -> Iterator[str]:
    episodes, graph = subject.episodes, subject.graph

    def over_the_maze() -> Any:
        figure, axes = _panel()
        plots.draw_maze(axes, subject.maze)
        return figure, axes

    if subject.events and graph is not None and (strip := draw_plan(subject.events, graph)):
        yield _image(strip, "A plan between two states from the data, as the models imagine it.")
    if graph is not None and graph.pos is None:
        figure, axes = _panel()
        plots.draw_edges(figure, axes, graph, columns=2)
        yield _image(figure, "The graph, along its latents' first two principal components.")
        graph = plots.placed(graph, subject.columns) if subject.maze else None
    if graph is not None:
        figure, axes = over_the_maze()
        plots.draw_edges(figure, axes, graph, columns=2)
        yield _image(figure, "The graph at its nodes' true positions, with any imagined edges.")
    if errors := subject.forward_errors:
        figure, axes = _panel()
        for values, label in zip(errors, ("forward model", "predicting no change"), strict=True):
            axes.plot(range(1, len(values) + 1), values.tolist(), ".-", label=label)
        axes.set(xlabel="steps ahead", ylabel="distance from the true latent", ylim=0)
        axes.legend()
        yield _image(figure, "The world model's error on held-out data.")
    if episodes is not None and "positions" in episodes:
        figure, axes = over_the_maze()
        plots.draw_plans(axes, episodes)
        yield _image(figure, "The subgoals and the route to the first goal of the first episodes.")

        figure, axes = over_the_maze()
        causes = failures(episodes, graph, subject.scale)
        plots.draw_failures(axes, episodes["positions"][:, -1], causes)
        failed = sum(int(flags.sum()) for flags in causes.values())
        yield _image(figure, f"Where and why {failed} of {len(episodes)} episodes failed.")
    if graph is not None:
        figure, axes = over_the_maze()
        other, latent_axes = _panel()
        plots.draw_latents(axes, latent_axes, graph)
        yield _image(figure, "The nodes, coloured by position.")
        yield _image(other, "Their latents, along the first two principal components.")
