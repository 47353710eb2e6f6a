"""The graph of latents whose distances count steps, with jumps priced at their expected cost.

A jump, such as a teleport, is a move whose outcome the agent does not choose. Beside the fields of
`mirage_tl.graph.build`, a graph of data that has any holds

    outcomes      [2, n]   the nodes that jumps were seen to leave and to reach
    probability   [n]      of each outcome, given that the robot leaves that node
    jump          [edges]  an edge from a gate to a goal, which costs the expected steps by jumping
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.data.trajectories import Encodes
from mirage_tl.envs.specs import Specs
from mirage_tl.graph.build import GraphBuilder
from mirage_tl.graph.edits import (
    distinct_edges,
    edge_weights,
    keep_edges,
    keep_nodes,
    with_imagined,
)
from mirage_tl.graph.kmeans import cluster_means, kmeans, nearest
from mirage_tl.graph.metric import Metric
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.graph.unconfirmed import with_tolls, without_tolls
from mirage_tl.parts.values import Positive, Weight

_BRISK, _JUMP = 0.9, 4.5  # a quantile of the moves' lengths, and a jump in such moves
_MOST_NODES, _STATES_PER_NODE = 2000, 50
_SAMPLES_PER_NODE = 64
_SEEN, _SURE = 2, 20  # jumps from a node that make it risky, and that can make it a gate
_ITERATIONS = 30  # of value iteration: each allows one more jump


def split_at_jumps(points: Tensor, episode: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the moves between [rows, width] points that are far longer than a brisk one.

    Returns [rows] episode numbers that also change at each, and the rows that they leave from.
    """
    within, length = episode.diff() == 0, points.diff(dim=0).norm(dim=-1)
    moved = length[within & (length > 0)].numpy(force=True)
    is_jump = within & (length > _JUMP * float(np.quantile(moved, _BRISK) if len(moved) else 0))
    return F.pad(is_jump | ~within, (1, 0)).cumsum(0), is_jump.nonzero()[:, 0]


class TemporalGraphBuilder(GraphBuilder):
    """Every length is in steps, as a `TemporalEncoder` counts them. It needs no position."""

    latents = "full"
    iterations = 10
    span = 4
    min_count = 2
    clearance: Positive = 12.0
    """A node's room is the number of nodes within this many steps of it."""
    caution: Weight = 2.0
    """Edges cost more by their lack of room, to this power. Shortest paths would graze corners."""
    dead_end: Positive = 10.0
    """The cost of losing the goal for good by a jump, in diameters of the graph."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        nodes = (specs.states or _MOST_NODES * _STATES_PER_NODE) // _STATES_PER_NODE
        return {"nodes": max(2, min(nodes, _MOST_NODES)), "even": True}

    def centroids(self, points: Tensor, trajectories: TensorDict) -> Tensor:
        """Data piles up where robots idle, so with `even` they fit a sample of even density."""
        if self.even:
            rough = nearest(points, kmeans(points, max(1, self.nodes // 4), iterations=3))
            cumulative = (1 / rough.bincount()[rough]).double().cumsum(0)
            draws = torch.rand(_SAMPLES_PER_NODE * self.nodes).to(cumulative) * cumulative[-1]
            points = points[torch.searchsorted(cumulative, draws)]
        return kmeans(points, self.nodes, self.iterations)

    def weighted(self, graph: Data, trajectories: TensorDict, metric: Metric) -> Data:
        edges = torch.cat([graph.edge_index, graph.edge_index.flip(0)], dim=1)
        steps = shortest_paths(edges, metric.lengths(graph, edges), graph.num_nodes)[0]
        room = (steps < self.clearance).sum(1).float()
        graph.surcharge = (room.quantile(0.9) / room).clamp(min=1) ** self.caution - 1
        return graph.update({"edge_weight": edge_weights(graph, graph.edge_index, metric)})

    def build(
        self, trajectories: TensorDict, encoder: Encodes, metric: Metric, device: Any = "cpu"
    ) -> Data:
        trajectories = trajectories.to(device)
        latents = encoder.encode_rows(trajectories)
        episode, rows = split_at_jumps(latents, trajectories["episode"])
        graph = super().build(trajectories.copy().set("episode", episode), encoder, metric, device)
        if graph.num_edges:  # a state is then found at a node that leads somewhere
            graph = keep_nodes(
                graph, graph.edge_index.flatten().bincount(minlength=graph.num_nodes) > 0
            )
        if not len(rows):
            return graph
        node = nearest(latents, graph.x)
        walks_out = (episode.diff() == 0) & (node.diff() != 0)
        exits = node[:-1][walks_out].bincount(minlength=graph.num_nodes)
        jumps = torch.stack([node[rows], node[rows + 1]])
        graph = with_tolls(with_jumps(without_tolls(graph), jumps, exits, self.dead_end))
        # To take a jump, the policy aims at where the jumps from its gate set out.
        gates = graph.edge_index[0, graph.jump].unique()
        middles = cluster_means(latents[rows], node[rows], graph.num_nodes)[0][gates]
        if len(gates):
            graph.observation[gates] = trajectories["observation"][
                rows[nearest(middles, latents[rows])]
            ]
        return graph


def with_jumps(graph: Data, jumps: Tensor, exits: Tensor, dead_end: float) -> Data:
    """A copy whose shortest paths have the least expected cost, given these uncertain moves.

    An edge out of a node that may jump costs, beside its length, the expected way back. A gate, a
    node that usually jumps, gets an edge to each goal that is cheaper to reach by jumping, at the
    expected cost that value iteration finds.

    Args:
        graph: With only the edges that can be walked.
        jumps: [2, n]: the nodes that each jump in the data left and reached.
        exits: [nodes]: how often each node was left by walking.
        dead_end: The cost of an outcome with no way on, in diameters of the graph.
    """
    graph, nodes = graph.clone(), graph.num_nodes
    outcomes, _, counts = distinct_edges(jumps, nodes)
    seen, (source, target) = jumps[0].bincount(minlength=nodes), graph.edge_index
    graph.outcomes, graph.probability = outcomes, counts / (seen + exits)[outcomes[0]]
    arrivals, column = outcomes[1].unique(return_inverse=True)
    chance = graph.edge_weight.new_zeros(nodes, len(arrivals))
    chance[outcomes[0], column] = graph.probability * (seen >= _SEEN)[outcomes[0]]

    cost = shortest_paths(graph.edge_index, graph.edge_weight, nodes)[0].T  # [from, to]
    lost = dead_end * float(cost[cost.isfinite()].max())
    graph.edge_weight += (chance[source] * cost[arrivals].clamp(max=lost)[:, target].T).sum(1)
    graph.jump = torch.zeros_like(graph.imagined)
    # A rare outcome cannot be ruled out by a few jumps, so a gate needs many.
    (gates,) = ((chance.sum(1) > 0.5) & (seen >= _SURE)).nonzero(as_tuple=True)
    if not len(gates):
        return graph

    cost = shortest_paths(graph.edge_index, graph.edge_weight, nodes)[0].T
    chance = F.normalize(chance[gates], p=1, dim=1)
    value = walking = cost[arrivals].clamp(max=lost)  # [arrivals, goals]
    for _ in range(_ITERATIONS):  # V(a, g) = min(walk to g, walk to a gate + 1 + E V(a′, g))
        jumping = 1 + chance @ value  # [gates, goals]
        value = walking.minimum(
            torch.stack([(way[gates, None] + jumping).amin(0) for way in cost[arrivals]])
        )
    gate, goal = (jumping < cost[gates].clamp(max=lost)).nonzero().T
    edges, known = torch.stack([gates[gate], goal]), graph.edge_index
    graph = keep_edges(graph, ~torch.isin(known[0] * nodes + known[1], edges[0] * nodes + goal))
    walked = graph.num_edges
    graph = with_imagined(graph, edges, jumping[gate, goal])
    graph.imagined[walked:], graph.jump[walked:] = False, True  # their outcomes were observed
    return graph
