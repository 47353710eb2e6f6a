"""Pictures: a graph and some routes over the maze, and where a dataset has been."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.files import write_picture
from mirage_tl.maze.grid import Maze

_EPISODES_SHOWN = 3
_GOALS_SHOWN = 3
_FEW_EDGES = 500  # more than this, drawn in bold, would hide the rest
_DPI = 110


def draw_run(
    path: Path,
    maze: Maze | None,
    graph: Data | None,
    episodes: TensorDict | None,
    title: str,
    columns: slice = slice(2),
) -> None:
    """The graph, beside some routes or, if it has no positions, beside itself over the maze."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    left, right = figure.subplots(1, 2)
    is_latent = graph is not None and graph.pos is None
    draw_maze(left, None if is_latent else maze)
    draw_maze(right, maze)
    if graph is None:
        left.set_title("No learned graph")
    else:
        draw_edges(figure, left, graph)
    if episodes is not None and "positions" in episodes:
        _draw_routes(right, episodes)
    elif is_latent and maze:
        draw_edges(None, right, placed(graph, columns))
    else:
        right.remove()
    figure.suptitle(title, fontsize=10)
    write_picture(path, figure, _DPI)


def placed(graph: Data, columns: slice) -> Data:
    """A copy whose nodes lie at these columns of their observations."""
    return graph.clone().update({"pos": graph.observation[:, columns]})


def draw_graph(path: Path, maze: Maze | None, graph: Data) -> None:
    figure = Figure(figsize=(8, 7), layout="constrained")
    draw_maze(axes := figure.subplots(), None if graph.pos is None else maze)
    draw_edges(figure, axes, graph)
    write_picture(path, figure, _DPI)


def draw_coverage(path: Path, position: Tensor, title: str) -> None:
    figure = Figure(figsize=(8, 7), layout="constrained")
    axes = figure.subplots()
    x, y = _plane(position).T.numpy()
    image = axes.hist2d(x, y, bins=120, norm="log")[-1]
    axes.set_aspect("equal")
    axes.set_title(title, parse_math=False)
    figure.colorbar(image, label="states", shrink=0.7)
    write_picture(path, figure, _DPI)


def _plane(points: Tensor) -> Tensor:
    """The first two coordinates of goal space."""
    return F.pad(points, (0, 2 - points.shape[-1]))


def principal_components(latents: Tensor) -> Tensor:
    """[n, 2]: the first two, of [n, latent] values."""
    centred = latents - latents.mean(0)
    return _plane(centred @ torch.linalg.svd(centred, full_matrices=False)[2][:2].T)


def draw_maze(axes: Axes, maze: Maze | None) -> None:
    axes.set_aspect("equal")
    if maze is None:
        return
    axes.set_xlabel("metres")
    centres, halves = maze.boxes()
    corners = centres[:, None] + halves[:, None] * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    axes.add_collection(PolyCollection(list(corners), color="0.78", linewidths=0.5))
    hidden = maze.thickness / 2 - maze.cell / 4  # a quarter cell of the outer walls is shown
    xlim, ylim = zip(centres.min(0) + hidden, centres.max(0) - hidden, strict=True)
    axes.set(xlim=xlim, ylim=ylim)


def draw_edges(figure: Figure | None, axes: Axes, graph: Data, columns: int = 5) -> None:
    """Over the nodes' positions or, if they have none, their latents' principal components.

    Any `figure` gets a legend with this many columns.
    """
    points = principal_components(graph.x) if graph.pos is None else graph.pos
    edges = points[graph.edge_index.T]
    confirmed = graph.confirmed if "confirmed" in graph else torch.zeros_like(graph.imagined)
    bold = 2.0 if graph.imagined.sum() < _FEW_EDGES else 0.3
    jump = graph.jump if "jump" in graph else torch.zeros_like(graph.imagined)
    outcomes = points[graph.outcomes.T] if "outcomes" in graph else edges[:0]
    for label, segments, colour, width, style in (
        ("jumps' outcomes", outcomes, "tab:purple", 0.3, ":"),
        ("rejected by the models", getattr(graph, "refused", edges[:0]), "#d9a0b8", 0.2, "-"),
        ("observed", edges[~graph.imagined & ~jump], "tab:blue", 0.15, "-"),
        ("imagined", edges[graph.imagined & ~confirmed], "tab:orange", bold, "-"),
        ("confirmed", edges[confirmed], "tab:green", bold, "-"),
        ("rejected by feedback", getattr(graph, "failed", edges[:0]), "tab:red", 1.5, "--"),
    ):
        if len(segments) and segments.shape[1:] == edges.shape[1:]:
            lines = LineCollection(_plane(segments).tolist(), label=f"{len(segments)} {label}")
            axes.add_collection(lines).set(color=colour, linewidth=width, linestyle=style)
    axes.plot(*_plane(points).T, "k.", markersize=3 if len(points) < 1000 else 1)
    where = " in latent space" * (graph.pos is None)
    axes.set_title(f"The graph{where}: {graph.num_nodes} nodes")
    if figure and (handles := axes.get_legend_handles_labels()[0]):
        legend = figure.legend(handles=handles, loc="outside lower left", ncols=columns, fontsize=8)
        for line in legend.get_lines():
            line.set_linewidth(2)


def _draw_routes(axes: Axes, episodes: TensorDict) -> None:
    for number, episode in enumerate(episodes[:_EPISODES_SHOWN].unbind(0)):
        targets, leg = torch.unique_consecutive(episode["targets"], dim=0, return_inverse=True)
        route, colour = _plane(episode["positions"])[leg < _GOALS_SHOWN], f"C{number}"
        axes.plot(*route.T, color=colour, linewidth=1.2)
        axes.plot(*route[0], "o", color=colour, label="start" if number == 0 else None)
        label = "goal" if number == 0 else None
        axes.plot(*_plane(targets[:_GOALS_SHOWN]).T, "*", color=colour, markersize=12, label=label)
    axes.set_title(f"Routes to the first {_GOALS_SHOWN} goals of the first episodes")
    _legend(axes)


def _legend(axes: Axes) -> None:
    axes.legend(loc="upper center", ncols=4, fontsize=8, borderaxespad=0.2, columnspacing=1)


def draw_plans(axes: Axes, episodes: TensorDict) -> None:
    for number, episode in enumerate(episodes[:_EPISODES_SHOWN].unbind(0)):
        first = (episode["targets"] == episode["targets"][0]).all(-1)
        for label, points, style, width in (
            ("walked", episode["positions"][first], "-", 1.5),
            ("planned", episode["subgoals"][first], ".--", 0.7),
            ("start", episode["positions"][:1], "o", 0),
            ("goal", episode["targets"][:1], "*", 0),
        ):
            (line,) = axes.plot(*_plane(points).T, style, color=f"C{number}", linewidth=width)
            line.set(markersize=4 if width else 10, label=label if number == 0 else "_")
    _legend(axes)


def draw_failures(axes: Axes, ends: Tensor, causes: dict[str, Tensor]) -> None:
    for (cause, flags), marker in zip(causes.items(), "Xs^o", strict=True):
        axes.plot(*_plane(ends[flags]).T, marker, alpha=0.7, label=f"{int(flags.sum())} {cause}")
    _legend(axes)


def draw_latents(maze_axes: Axes, latent_axes: Axes, graph: Data) -> None:
    """Each node has one colour in both: red grows with x, and green with y."""
    points = _plane(graph.pos)
    shares = (points - points.amin(0)) / (points.amax(0) - points.amin(0)).clamp(min=1e-9)
    colours = F.pad(0.9 * shares, (0, 1), value=0.5).tolist()
    for axes, where in ((maze_axes, points), (latent_axes, principal_components(graph.x))):
        axes.scatter(where[:, 0], where[:, 1], c=colours, s=14)
