"""Shortest paths to many goals at once."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from scipy.sparse import csgraph, csr_array
from torch import Tensor

from mirage_tl.errors import InputError

Routes = tuple[Tensor, Tensor]

MAX_ROUTES = 2**28  # goals x nodes: 3 GB of costs and hops
_SCIPY_BLOCK = 2**21  # goals x nodes that it returns at once, in double precision
_BLOCK = 2**28  # goals x edges that are searched at once. Only a frontier of them is ever held.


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
    if len(goals) * nodes > MAX_ROUTES:
        raise InputError(
            f"routes from {nodes} nodes to {len(goals)} goals are more than the limit of "
            f"{MAX_ROUTES}: give fewer `goals` at a time"
        )
    # Relaxation does more work than Dijkstra's algorithm, but all of it in parallel.
    search = dijkstra if edge_index.is_cpu else bellman_ford
    return search(edge_index, edge_weight, nodes, goals)


def _arrivals(edge_index: Tensor, weight: Tensor, nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The edges in order of their targets: weights, sources, and where each target's start."""
    target, order = edge_index[1].sort(stable=True)
    starts = torch.searchsorted(target, torch.arange(nodes + 1, device=target.device))
    return weight.detach()[order], edge_index[0, order], starts


def _by_blocks(
    search: Callable[[Tensor], Routes], weight: Tensor, nodes: int, goals: Tensor, size: int
) -> Routes:
    """`search` takes some goals, and gives a negative next hop where there is none."""
    cost = weight.new_empty(len(goals), nodes)
    next_hop, node = (
        torch.empty_like(cost, dtype=torch.long),
        torch.arange(nodes, device=cost.device),
    )
    for start in range(0, len(goals), size := max(1, size)):
        cost[start : start + size], hops = search(goals[start : start + size])
        next_hop[start : start + size] = torch.where(hops < 0, node, hops)
    return cost, next_hop


def dijkstra(edge_index: Tensor, weight: Tensor, nodes: int, goals: Tensor) -> Routes:
    """SciPy's search, outwards from each goal along the reversed edges. For the CPU."""
    # Given by rows, so that parallel edges stay apart. By coordinates, they would be summed.
    weights, sources, starts = _arrivals(edge_index, weight, nodes)
    parts = weights.double().numpy(), sources.int().numpy(), starts.int().numpy()
    reverse = csr_array(parts, shape=(nodes, nodes))

    def search(block: Tensor) -> Routes:
        cost, before = csgraph.dijkstra(reverse, indices=block.numpy(), return_predecessors=True)
        return torch.from_numpy(cost), torch.from_numpy(before)

    return _by_blocks(search, weight, nodes, goals, _SCIPY_BLOCK // nodes)


def bellman_ford(edge_index: Tensor, weight: Tensor, nodes: int, goals: Tensor) -> Routes:
    """Relaxation in torch, in single precision, for many goals at once, on any device."""
    search = partial(_relax, *_arrivals(edge_index, weight, nodes))
    return _by_blocks(search, weight, nodes, goals, _BLOCK // max(1, len(weight)))


def _relax(weights: Tensor, sources: Tensor, starts: Tensor, goals: Tensor) -> Routes:
    """cost[u] ← min(cost[u], weight + cost[v]), for each edge u→v whose end has just improved.

    An entry is a place in the flattened [goals, nodes] table. It holds a cost's 32 bits above
    those of the next edge's number, so that one minimum keeps both.
    """
    nodes, device, weights = len(starts) - 1, goals.device, weights.float()
    degrees, ends = starts.diff().int(), starts[1:].int()
    shifts = (sources - torch.repeat_interleave(degrees)).int()  # u - v
    table = goals.new_full((len(goals) * nodes,), -1, dtype=torch.long)
    next_edge, cost = table.view(torch.int32)[::2], table.view(torch.float32)[1::2]
    frontier = (torch.arange(len(goals), device=device) * nodes + goals).int()
    cost.fill_(torch.inf)[frontier] = 0
    won = torch.ones_like(frontier)  # an entry may be there several times, but wins only once
    while len(frontier):
        node = frontier % nodes
        degree = _at(degrees, node) * won
        last = degree.cumsum(0, dtype=torch.int32)
        # For each edge into the frontier, its place there.
        owner = torch.repeat_interleave(degree, output_size=int(last[-1]))
        edge = _at(_at(ends, node) - last, owner)
        edge += torch.arange(len(owner), dtype=torch.int32, device=device)
        entry = _at(frontier, owner) + _at(shifts, edge)
        through = _at(_at(cost, frontier), owner) + _at(weights, edge)
        offers = torch.stack([edge, through.view(torch.int32)], dim=1).view(torch.long).view(-1)
        # A hop changes only when its cost strictly falls, so edges of no weight form no loop.
        better = (through < _at(cost, entry)).nonzero().view(-1)
        frontier, offers = _at(entry, better), _at(offers, better)
        table.scatter_reduce_(0, frontier.long(), offers, "amin")
        won = _at(table, frontier) == offers
    next_hop = F.pad(sources - shifts, (0, 1), value=-1)[next_edge]
    return cost.view(-1, nodes), next_hop.view(-1, nodes)


def _at(values: Tensor, index: Tensor) -> Tensor:
    """values[index], without widening an index of 32 bits: memory traffic is what takes time."""
    return values.index_select(0, index)


def look_ahead(
    next_hop: Tensor, lengths: Callable[[Tensor, Tensor], Tensor], distance: float
) -> Tensor:
    """For each entry of a next-hop table, the first node that is `distance` along, or the last.

    `lengths` measures from some nodes to others.
    """
    node = torch.arange(next_hop.shape[1], device=next_hop.device).expand_as(next_hop)
    walked = torch.zeros_like(next_hop, dtype=torch.float)
    while True:
        onward = torch.where(walked < distance, next_hop.gather(1, node), node)
        if torch.equal(onward, node):
            return onward
        walked += lengths(node, onward)
        node = onward
