"""Shortest paths to many goals at once."""

import torch
from scipy.sparse import csgraph, csr_array
from torch import Tensor

Routes = tuple[Tensor, Tensor]

_BLOCK = 2**22  # edges x goals relaxed at once


def shortest_paths(
    edge_index: Tensor, edge_weight: Tensor, nodes: int, goals: Tensor | None = None
) -> Routes:
    """The cost from every node to each goal, and the next node on the way: [goals, nodes] each.

    Edges are directed, and weights are not negative. By default every node is a goal. Where there
    is no path the cost is infinite. There, and at the goal, a node is its own next hop.
    """
    if (edge_weight < 0).any() or edge_weight.isnan().any():
        raise ValueError("edge weights must be numbers that are not negative")
    if goals is None:
        goals = torch.arange(nodes, device=edge_index.device)
    # Relaxation does more work than Dijkstra's algorithm, but all of it in parallel.
    search = dijkstra if edge_index.is_cpu else bellman_ford
    return search(edge_index, edge_weight, nodes, goals)


def dijkstra(edge_index: Tensor, weight: Tensor, nodes: int, goals: Tensor) -> Routes:
    """SciPy's search, outwards from each goal along the reversed edges. For the CPU."""
    source, target = edge_index
    order = target.argsort(stable=True)
    row_starts = torch.searchsorted(target[order], torch.arange(nodes + 1))
    # Given by rows, so that parallel edges stay apart. By coordinates, they would be summed.
    parts = weight[order].double().numpy(), source[order].int().numpy(), row_starts.int().numpy()
    reverse = csr_array(parts, shape=(nodes, nodes))
    cost, before = csgraph.dijkstra(reverse, indices=goals.numpy(), return_predecessors=True)
    next_hop = torch.from_numpy(before).long()
    next_hop = torch.where(next_hop < 0, torch.arange(nodes), next_hop)
    return torch.from_numpy(cost).to(weight.dtype), next_hop


def bellman_ford(edge_index: Tensor, weight: Tensor, nodes: int, goals: Tensor) -> Routes:
    """Relaxation in torch, for many goals at once, on any device."""
    blocks = goals.split(max(1, _BLOCK // max(1, len(weight))))
    costs, hops = zip(*(_relax(edge_index, weight, nodes, b) for b in blocks), strict=True)
    return torch.cat(costs), torch.cat(hops)


def _relax(edge_index: Tensor, weight: Tensor, nodes: int, goals: Tensor) -> Routes:
    """cost[u] ← min over edges u→v of weight + cost[v], until nothing improves."""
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
