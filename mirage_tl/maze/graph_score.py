"""How true a graph is to the maze's real layout."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.blocks import in_blocks
from mirage_tl.graph.edits import crossings, keep_edges
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.maze.bridges import edge_lengths
from mirage_tl.maze.grid import Maze

_POINTS_PER_SIDE = 3  # of the square in each cell that starts and goals are drawn from
_SHORT = 3  # cells: the way round even a single wall cell is longer


def crosses_wall(segments: Tensor, maze: Maze) -> Tensor:
    """[n]: whether [n, 2, 2] segments pass through a wall, by clipping them to each box."""
    centres, halves = (segments.new_tensor(part) for part in maze.boxes())

    def hits(block: Tensor) -> Tensor:
        start, end = block[:, None].unbind(2)
        # The shares of the segment at which it meets each side. Parallel to it, they are infinite.
        low, high = ((centres + side - start) / (end - start) for side in (-halves, halves))
        enters, leaves = low.minimum(high).amax(-1), low.maximum(high).amin(-1)
        return (enters.clamp(min=0) < leaves.clamp(max=1)).any(-1)

    return in_blocks(hits, segments, 1024)


def score_graph(
    graph: Data, observed: Data, maze: Maze, locate: Callable[[Tensor], Tensor]
) -> dict[str, float | None]:
    """`locate` gives the planner's nodes for [n, 2] positions. A share of nothing is None.

    An imagined edge that crosses a wall counts towards neither `recall` nor `connected`. Most
    edges of a bridge through a wall lie on the floor, so `strict_precision` faults them all.
    """
    label = crossings(graph)
    through = graph.imagined & crosses_wall(graph.pos[graph.edge_index.T], maze)
    true, observed = keep_edges(graph, ~through), keep_edges(observed, ~observed.imagined)

    cells, passages = (torch.from_numpy(part) for part in maze.passages())
    side = torch.linspace(-maze.jitter, maze.jitter, _POINTS_PER_SIDE)
    points = (cells.float()[:, None] + torch.cartesian_prod(side, side)).flatten(0, 1)
    lost = _lengths(observed, nearest(cells.float(), observed.pos))[*passages] > _SHORT * maze.cell
    found = _lengths(true, nearest(cells.float(), true.pos))[*passages] <= _SHORT * maze.cell
    return {
        "imagined_edges": int(graph.imagined.sum()),
        "precision": _share(~through[graph.imagined]),
        "strict_precision": _share(~torch.isin(label, label[through])[graph.imagined]),
        "recall": _share(found[lost]),
        "connected": _share(_lengths(true, locate(points)).isfinite()),
    }


def _lengths(graph: Data, nodes: Tensor) -> Tensor:
    """[from, to]: metres along the graph between these nodes."""
    goals, which = nodes.unique(return_inverse=True)
    weights = edge_lengths(graph, graph.edge_index)
    return shortest_paths(graph.edge_index, weights, graph.num_nodes, goals)[0].T[nodes][:, which]


def _share(flags: Tensor) -> float | None:
    return int(flags.sum()) / flags.numel() if flags.numel() else None
