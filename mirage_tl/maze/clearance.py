"""Keeping routes off the walls, by where the data never went."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.envs.specs import Specs
from mirage_tl.graph.build import GraphBuilder
from mirage_tl.graph.edits import edge_weights
from mirage_tl.graph.metric import Metric
from mirage_tl.parts.values import AUTO, Auto, Positive, Weight

_EXPOSURE_CELLS = 3  # across the clearance
_MOST_DIMENSIONS = 3  # the cells around a node grow as a power of this


class ClearanceGraphBuilder(GraphBuilder):
    """Where states have a position in a plane or in space, edges near the data's rim cost more."""

    clearance: Auto[Positive] = AUTO
    """A node's exposure is the share of the space within this distance that no data reached.
    `auto` is 1.25 m."""
    exposure_cost: Weight = 6.0
    """Lengths are multiplied by 1 + this x exposure."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        return super().defaults(specs) | {"clearance": 1.25 * specs.scale}

    def weighted(self, graph: Data, trajectories: TensorDict, metric: Metric) -> Data:
        if graph.pos is None or graph.pos.shape[1] > _MOST_DIMENSIONS:
            return super().weighted(graph, trajectories, metric)
        shares = exposure(graph.pos, trajectories["achieved_goal"], self.clearance)
        return with_exposure(graph, shares, self.exposure_cost, metric)


def with_exposure(graph: Data, shares: Tensor, cost: float, metric: Metric) -> Data:
    """A copy whose edges cost their length times 1 + `cost` x their nodes' [nodes] `shares`."""
    graph = graph.clone().update({"exposure": shares, "surcharge": cost * shares})
    return graph.update({"edge_weight": edge_weights(graph, graph.edge_index, metric)})


def exposure(points: Tensor, visited: Tensor, radius: float) -> Tensor:
    """For each point, the share of the grid cells within `radius` that hold no visited position.

    Shortest paths cut corners, and a body is wider than its centre. Where the data never went is
    the learner's only sign of a wall.
    """
    size = radius / _EXPOSURE_CELLS
    # The least position lies in the middle of a cell, where no rounding moves it to the next.
    least, border = visited.amin(0), 2 * _EXPOSURE_CELLS + 0.5
    extent = ((visited.amax(0) - least) / size + 2 * border).long() + 1
    strides = extent.cumprod(0) // extent

    def cell(positions: Tensor) -> Tensor:
        return (((positions - least) / size + border).long() * strides).sum(-1)

    axis = torch.arange(-_EXPOSURE_CELLS, _EXPOSURE_CELLS + 1, device=points.device)
    offsets = torch.cartesian_prod(*[axis] * points.shape[1]).view(-1, points.shape[1])
    disc = (offsets[offsets.square().sum(-1) <= _EXPOSURE_CELLS**2] * strides).sum(-1)
    return 1 - torch.isin(cell(points)[:, None] + disc, cell(visited).unique()).float().mean(1)
