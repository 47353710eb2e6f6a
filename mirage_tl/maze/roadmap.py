"""The motion-planning baseline's graph. Unlike the learned one, it is made from the true walls."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.blocks import in_blocks
from mirage_tl.envs.robots import CELL_SIZE
from mirage_tl.errors import InputError
from mirage_tl.graph.metric import Euclidean
from mirage_tl.maze.clearance import with_exposure
from mirage_tl.maze.grid import Maze
from mirage_tl.parts.values import MAX_NODES

_SPACING = 1.0  # metres between nodes
_REACH = 2.3  # an edge spans up to a knight's move, which gives 16 directions
_MARGIN = 0.95  # nodes and edges keep this far from the walls
_COMFORT = 2.0  # exposure rises from 0 at this distance from a wall to 1/2 at the wall


def roadmap(
    maze: Maze, encode: Callable[[Tensor], Tensor], exposure_cost: float, unit_weights: bool = False
) -> Data:
    """A lattice over the floor, whose nodes are found by position. `encode` gives their latents."""
    scale = maze.cell / CELL_SIZE  # the lattice is laid out at the ants' scale
    centres, halves = (torch.from_numpy(part / scale).float() for part in maze.boxes())

    def gap(points: Tensor) -> Tensor:
        return ((points[:, None] - centres).abs() - halves).relu().norm(dim=-1).amin(1)

    clearance = partial(in_blocks, gap, size=1024)
    spans = zip(centres.amin(0).tolist(), centres.amax(0).tolist(), strict=True)
    points = torch.cartesian_prod(*(torch.arange(*span, _SPACING) for span in spans))
    points = points[clearance(points) >= _MARGIN]
    if len(points) > MAX_NODES:
        raise InputError(
            f"motion planning needs {len(points)} nodes in this maze, and the limit is {MAX_NODES}"
        )
    near = (torch.cdist(points, points) <= _REACH).fill_diagonal_(False)
    edges = near.nonzero().T
    edges = edges[:, clearance(points[edges].mean(0)) >= _MARGIN]
    latents = encode(pos := scale * points)
    graph = Data(x=latents, state_x=latents, pos=pos, key=pos, masked=torch.tensor(True))
    graph.edge_index, graph.unit_weights = edges, torch.tensor(unit_weights)
    graph.imagined = torch.zeros_like(edges[0], dtype=torch.bool)
    shares = (1 - clearance(points) / _COMFORT).relu() / 2
    return with_exposure(graph, shares, exposure_cost, Euclidean())
