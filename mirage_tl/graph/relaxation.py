"""Bellman-Ford to many goals at once, as one Warp kernel."""

from typing import Any

import torch
import warp as wp
from torch import Tensor

from mirage_tl.graph.paths import Routes, by_rows

_SWEEPS_PER_CHECK = 16  # a check waits for the device


@wp.kernel(enable_backward=False)
def _relax(
    weights: wp.array[Any],
    targets: wp.array[wp.int32],
    starts: wp.array[wp.int32],
    cost: wp.array2d[Any],
    next_hop: wp.array2d[wp.int64],
    last_change: wp.array[wp.int32],
    sweep: int,
) -> None:
    """cost[u, g] ← min over edges u→v of weight + cost[v, g], in place.

    A thread writes only its own entry, and costs only fall, so a stale read merely delays. A hop
    changes only when its cost strictly falls, so edges of no weight form no loop.
    """
    node, goal = wp.tid()
    best = cost[node, goal]
    hop = wp.int32(-1)
    for edge in range(starts[node], starts[node + 1]):
        through = weights[edge] + cost[targets[edge], goal]
        if through < best:
            best = through
            hop = targets[edge]
    if hop >= 0:
        cost[node, goal] = best
        next_hop[node, goal] = wp.int64(hop)
        last_change[0] = sweep


def bellman_ford(edge_index: Tensor, weight: Tensor, nodes: int, goals: Tensor) -> Routes:
    """As `shortest_paths`, on any device. Neighbouring threads share a node, and so its edges."""
    wp.config.log_level = wp.LOG_WARNING
    wp.init()
    node = torch.arange(nodes, device=weight.device)[:, None]
    cost = weight.new_zeros(nodes, len(goals)).masked_fill(node != goals, torch.inf)
    next_hop, last_change = node.repeat(1, len(goals)), node.new_zeros(1, dtype=torch.int32)
    tensors = *by_rows(edge_index[0], edge_index[1], weight, nodes), cost, next_hop, last_change
    arrays = [wp.from_torch(tensor) for tensor in tensors]
    stream = wp.stream_from_torch(weight.device) if weight.is_cuda else None
    sweep = 0
    while last_change == sweep:
        for _ in range(_SWEEPS_PER_CHECK):
            sweep += 1
            wp.launch(_relax, cost.shape, [*arrays, sweep], device=arrays[0].device, stream=stream)
    return cost.T, next_hop.T
