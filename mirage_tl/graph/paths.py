"""Shortest paths to many goals at once."""

import torch
from scipy.sparse import csgraph, csr_array
from torch import Tensor

from mirage_tl.errors import InputError

Routes = tuple[Tensor, Tensor]

MAX_ROUTES = 2**28  # goals x nodes: 3 GB of costs and hops
_BLOCK = 2**18  # goals x nodes that SciPy returns at once, in double precision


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
    if edge_index.is_cpu:
        return dijkstra(edge_index, edge_weight, nodes, goals)
    # Relaxation does more work than Dijkstra's algorithm, but all of it in parallel.
    from mirage_tl.graph.relaxation import bellman_ford  # Warp is slow to import

    return bellman_ford(edge_index, edge_weight, nodes, goals)


def by_rows(row: Tensor, column: Tensor, weight: Tensor, nodes: int) -> tuple[Tensor, ...]:
    """Edges as compressed rows: their weights, their columns, and where each row starts."""
    row, order = row.sort(stable=True)
    starts = torch.searchsorted(row, torch.arange(nodes + 1, device=row.device), out_int32=True)
    return weight.detach()[order], column[order].int(), starts


def dijkstra(edge_index: Tensor, weight: Tensor, nodes: int, goals: Tensor) -> Routes:
    """SciPy's search, outwards from each goal along the reversed edges. For the CPU."""
    # Given by rows, so that parallel edges stay apart. By coordinates, they would be summed.
    parts = by_rows(edge_index[1], edge_index[0], weight.double(), nodes)
    reverse = csr_array(tuple(part.numpy() for part in parts), shape=(nodes, nodes))
    cost, next_hop = weight.new_empty(len(goals), nodes), edge_index.new_empty(len(goals), nodes)
    node, size = torch.arange(nodes), max(1, _BLOCK // nodes)
    for block, costs, hops in zip(*(t.split(size) for t in (goals, cost, next_hop)), strict=True):
        found = csgraph.dijkstra(reverse, indices=block.numpy(), return_predecessors=True)
        lengths, before = map(torch.from_numpy, found)
        costs.copy_(lengths)
        hops.copy_(torch.where(before < 0, node, before))
    return cost, next_hop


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
