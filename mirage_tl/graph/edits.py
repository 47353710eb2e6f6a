"""Changing a graph. Each function gives a copy, and leaves its argument as it was."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.graph.kmeans import kmeans, nearest
from mirage_tl.graph.metric import Metric
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.parts.base import Part

_NODE_FIELDS = ("x", "state_x", "observation", "pos", "exposure", "surcharge", "key", "bridge")
_EDGE_FIELDS = ("edge_weight", "edge_count", "edge_action", "imagined", "jump", "toll")
_EDGE_FIELDS_OF_FEEDBACK = ("confirmed", "attempts", "successes", "prior_weight")
_CUT_ITERATIONS = 25
_MIN_LENGTH = 1e-3  # mean edges: so that no two nodes are at no cost from each other
_DETOUR, _SLACK = 2.0, 2.0  # a way back may be this many times as long, and this many edges more


class GraphEdit(Part):
    """A change that `imagination.edits` can list."""

    def __call__(self, graph: Data) -> Data:
        raise NotImplementedError


def cut(graph: Data, parts: int) -> Data:
    """The graph without the edges between its parts, which are k-means clusters of its nodes."""
    if parts == 1:
        return graph
    part = nearest(graph.x, kmeans(graph.x, parts, _CUT_ITERATIONS))
    source, target = part[graph.edge_index]
    return keep_edges(graph, source == target)


def _edge_fields(graph: Data) -> list[str]:
    return [name for name in (*_EDGE_FIELDS, *_EDGE_FIELDS_OF_FEEDBACK) if name in graph]


def keep_edges(graph: Data, kept: Tensor) -> Data:
    """A copy with only the [edges] that are flagged."""
    # `Data.edge_subgraph` tells the fields of edges by their length, which others can share.
    graph = graph.clone()
    graph.edge_index = graph.edge_index[:, kept]
    return graph.update({name: graph[name][kept] for name in _edge_fields(graph)})


def keep_nodes(graph: Data, kept: Tensor) -> Data:
    graph = keep_edges(graph, kept[graph.edge_index].all(0))
    graph.edge_index = (kept.cumsum(0) - 1)[graph.edge_index]
    return graph.update({name: graph[name][kept] for name in _NODE_FIELDS if name in graph})


def with_nodes(graph: Data, values: dict[str, Tensor]) -> Data:
    """A copy with more nodes. The fields that `values` lacks are zero for them."""
    return _extended(graph, [name for name in _NODE_FIELDS if name in graph], values)


def with_imagined(graph: Data, edges: Tensor, weight: Tensor) -> Data:
    """A copy with more edges, which are marked as imagined."""
    values = {"edge_weight": weight, "prior_weight": weight}
    graph = _extended(
        graph, _edge_fields(graph), values | {"imagined": torch.ones_like(weight, dtype=torch.bool)}
    )
    graph.edge_index = torch.cat([graph.edge_index, edges], dim=1)
    return graph


def _extended(graph: Data, fields: list[str], values: dict[str, Tensor]) -> Data:
    count, graph = len(next(iter(values.values()))), graph.clone()
    for name in fields:
        zeros = graph[name].new_zeros(count, *graph[name].shape[1:])
        graph[name] = torch.cat([graph[name], values.get(name, zeros)])
    return graph


def bridge_numbers(graph: Data) -> Tensor:
    """[nodes]: `bridge`, which a graph that was never bridged lacks."""
    return graph.bridge if "bridge" in graph else graph.edge_index.new_zeros(graph.num_nodes)


def crossings(graph: Data) -> Tensor:
    """[edges]: a label that the edges of one bridge share, as do an edge and its reverse."""
    bridge = bridge_numbers(graph)[graph.edge_index].amax(0)
    pair = distinct_edges(graph.edge_index.sort(dim=0).values, graph.num_nodes)[1]
    return torch.where(bridge > 0, -bridge, pair)


def distinct_edges(edge_index: Tensor, nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct edges in order, which of them each given edge is, and how often each occurs."""
    keys = edge_index[0] * nodes + edge_index[1]
    keys, which, counts = keys.unique(return_inverse=True, return_counts=True)
    return torch.stack([keys // nodes, keys % nodes]), which, counts


def edge_weights(graph: Data, edge_index: Tensor, metric: Metric) -> Tensor:
    """[edges]: what these [2, edges] pairs of nodes would cost as observed edges."""
    lengths = metric.lengths(graph, torch.cat([graph.edge_index, edge_index], dim=1))
    length = lengths[graph.num_edges :].clamp(min=_MIN_LENGTH * (float(lengths.mean()) or 1.0))
    if "unit_weights" in graph and graph.unit_weights:
        return torch.ones_like(length)
    if "surcharge" not in graph:
        return length
    on_bridge = bridge_numbers(graph)[edge_index].any(0)  # what exposes it is the gap, not a wall
    return length * (1 + graph.surcharge[edge_index].mean(0) * ~on_bridge)


def route_costs(graph: Data, weight: Tensor, among: Tensor) -> Tensor:
    """[from, to]: the cost of the shortest path over those [edges] that are flagged."""
    return shortest_paths(graph.edge_index[:, among], weight[among], graph.num_nodes)[0].T


def against_traffic(graph: Data, metric: Metric) -> Tensor:
    """[from, to]: the pairs of nodes that the data joins the other way, and this way at best by a
    detour, as on the two sides of a one-way door."""
    lengths, observed = metric.lengths(graph, graph.edge_index), ~graph.imagined
    route = route_costs(graph, lengths, observed)
    return route > _DETOUR * route.T + _SLACK * lengths[observed].mean()


def is_reverse(graph: Data, edges: Tensor) -> Tensor:
    """[n]: whether each of [2, n] pairs of nodes is an observed edge, backwards."""
    return _is_among(edges.flip(0), graph.edge_index[:, ~graph.imagined], graph.num_nodes)


def _is_among(edges: Tensor, others: Tensor, nodes: int) -> Tensor:
    return torch.isin(edges[0] * nodes + edges[1], others[0] * nodes + others[1])


def with_new_edges(graph: Data, edges: Tensor, factor: float, metric: Metric) -> Data:
    """A copy with those of the edges that it lacks, imagined at `factor` times the usual cost.

    An observed edge gains its reverse only where the data has no way back that is nearly as short.
    A `directed` graph gains no reverse, and no other edge against the traffic.
    """
    edges = edges if graph.directed else torch.cat([edges, edges.flip(0)], dim=1)
    edges = distinct_edges(edges, graph.num_nodes)[0]
    edges = edges[:, ~_is_among(edges, graph.edge_index, graph.num_nodes)]
    if edges.numel():
        against, reverse = against_traffic(graph, metric)[*edges], is_reverse(graph, edges)
        edges = edges[:, ~(against | reverse) if graph.directed else against | ~reverse]
    return with_imagined(graph, edges, factor * edge_weights(graph, edges, metric))
