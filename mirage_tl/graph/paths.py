"""Shortest paths to many goals at once, as tensor operations."""

import torch
from torch import Tensor

_BLOCK = 2**22  # edges x goals relaxed at once


def shortest_paths(
    edge_index: Tensor, edge_weight: Tensor, nodes: int, goals: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The cost from every node to each goal, and the next node on the way: [goals, nodes] each.

    Edges are directed, and weights are not negative. By default every node is a goal. Where there
    is no path the cost is infinite. There, and at the goal, a node is its own next hop.
    """
    if (edge_weight < 0).any() or edge_weight.isnan().any():
        raise ValueError("edge weights must be numbers that are not negative")
    if goals is None:
        goals = torch.arange(nodes, device=edge_index.device)
    blocks = goals.split(max(1, _BLOCK // max(1, len(edge_weight))))
    costs, hops = zip(*(_relax(edge_index, edge_weight, nodes, b) for b in blocks), strict=True)
    return torch.cat(costs), torch.cat(hops)


def _relax(edge_index: Tensor, weight: Tensor, nodes: int, goals: Tensor) -> tuple[Tensor, Tensor]:
    """Bellman-Ford: cost[u] ← min over edges u→v of weight + cost[v], until nothing improves."""
    source, target = edge_index
    node = torch.arange(nodes, device=goals.device)[:, None]
    cost = weight.new_zeros(nodes, len(goals)).masked_fill(node != goals, torch.inf)
    next_hop = node.expand_as(cost)
    owner = source[:, None].expand(-1, len(goals))
    while True:
        through = cost[target] + weight[:, None]  # [edges, goals]
        best = cost.scatter_reduce(0, owner, through, "amin")
        improved = best < cost
        if not improved.any():
            return cost.T, next_hop.T
        # A hop changes only when its cost strictly falls, so edges of no weight form no loop.
        candidates = torch.where(through == best[source], target[:, None], nodes)
        hop = torch.full_like(next_hop, nodes).scatter_reduce_(0, owner, candidates, "amin")
        cost, next_hop = best, torch.where(improved, hop, next_hop)


def look_ahead(next_hop: Tensor, positions: Tensor, distance: float) -> Tensor:
    """For each entry of a next-hop table, the first node that is `distance` along, or the last."""
    node = torch.arange(next_hop.shape[1], device=next_hop.device).expand_as(next_hop)
    walked = positions.new_zeros(next_hop.shape)
    while True:
        onward = torch.where(walked < distance, next_hop.gather(1, node), node)
        if torch.equal(onward, node):
            return onward
        walked += (positions[onward] - positions[node]).norm(dim=-1)
        node = onward
