"""Distance: the one source of edge costs, the look-ahead, progress and stalls."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from mirage_tl.parts.base import Part


def node_goals(graph: Data) -> Tensor:
    """[nodes, ...]: each node as a goal. That is its position, or else a whole observation."""
    return graph.pos if graph.pos is not None else graph.observation


def all_distances(starts: Tensor, ends: Tensor) -> Tensor:
    """[n, m], between [n, d] and [m, d] points, however far from the origin they lie."""
    return torch.cdist(starts, ends, compute_mode="donot_use_mm_for_euclid_dist").float()


class Metric(Part):
    """Places states and goals at points, and measures between those."""

    in_goal_units: ClassVar[bool] = False
    """Whether a short move is about as long as in goal space. If not, default lengths follow the
    graph's edges."""

    def point(self, goal: Tensor, latent: Tensor) -> Tensor:
        """[..., width]: where something lies, given as a flat [..., goal] and a [..., latent]."""
        raise NotImplementedError

    def distance(self, start: Tensor, end: Tensor) -> Tensor:
        """[...], between two points that broadcast together."""
        return torch.linalg.vector_norm(end - start, dim=-1).float()

    def nodes(self, graph: Data) -> Tensor:
        """[nodes, width]: the nodes' points."""
        return self.point(node_goals(graph).flatten(1), graph.x)

    def lengths(self, graph: Data, edge_index: Tensor) -> Tensor:
        """[edges], for [2, edges] pairs of the graph's nodes."""
        return self.distance(*self.nodes(graph)[edge_index])


class Euclidean(Metric):
    """Straight lines in goal space: metres, in a maze."""

    in_goal_units = True

    def point(self, goal: Tensor, latent: Tensor) -> Tensor:
        return goal if goal.is_floating_point() else goal.float()


class LatentDistance(Metric):
    """Straight lines between latents. It counts steps if the encoder was trained to make it so."""

    def point(self, goal: Tensor, latent: Tensor) -> Tensor:
        return latent


class LearnedDistance(Metric, nn.Module):
    """Straight lines between the points that a trained `distance` stage maps goals to."""

    in_goal_units = True

    def __init__(self, model: Any) -> None:
        self.model = model

    def point(self, goal: Tensor, latent: Tensor) -> Tensor:
        return self.model.encode(goal)
