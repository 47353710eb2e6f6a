"""The latent graph: clusters as nodes, and observed transitions as edges (section 3.3).

The graph is a torch-geometric `Data` with

    x            [nodes, latent]  centroids
    state_x      [nodes, latent]  the direction of the members' mean full-state latent
    pos          [nodes, goal]    the members' mean position
    exposure     [nodes]          the share of the space around a node that no data reached
    edge_index   [2, edges]       directed
    edge_weight  [edges]
    edge_count   [edges]          how often the edge was walked in this direction
    edge_action  [edges, action]  the mean action that set out along it
    imagined     [edges]
    masked       []               whether `x` holds the latents of positions alone
    key          [nodes, goal]    centres in goal space, only if nodes are found there

Bridging and feedback add

    bridge       [nodes]          0, or the number of the bridge that a new node belongs to
    refused      [n, 2, goal]     the ends of proposals that the forward ensemble rejected
    failed       [n, 2, goal]     the ends of imagined edges and bridges that could not be walked
    confirmed    [edges]          imagined, and then walked
    attempts     [edges]          in practice
    successes    [edges]
    prior_weight [edges]          the cost before any practice
"""

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.config import GraphConfig
from mirage_tl.errors import InputError
from mirage_tl.graph.kmeans import cluster_means, kmeans, nearest

_NODE_FIELDS = ("x", "state_x", "pos", "exposure", "key", "bridge")
_EDGE_FIELDS = ("edge_weight", "edge_count", "edge_action", "imagined")
_EDGE_FIELDS_OF_FEEDBACK = ("confirmed", "attempts", "successes", "prior_weight")
_EXPOSURE_CELLS = 3  # across the clearance
_EVEN_ITERATIONS = 3  # enough to settle, and too few to drift
_CUT_ITERATIONS = 25
_MIN_WEIGHT = 1e-3  # so that no two nodes are at no cost from each other


def build_graph(
    trajectories: TensorDict, latents: Tensor, state_latents: Tensor, config: GraphConfig
) -> Data:
    """The graph of `latents`, one for each row of the trajectories. Empty clusters are dropped."""
    if len(latents) < config.nodes:
        raise InputError(f"graph.nodes ({config.nodes}) is more than the {len(latents)} states")
    positions = trajectories["achieved_goal"]
    points = trajectories.get("view", positions) if config.latents == "none" else latents
    start, iterations = None, config.iterations
    if config.even:
        cluster = nearest(positions, kmeans(positions, config.nodes, iterations))
        start, iterations = cluster_means(points, cluster, config.nodes)[0], _EVEN_ITERATIONS
    centroids = kmeans(points, config.nodes, iterations, start)
    used, node = nearest(points, centroids).unique(return_inverse=True)
    graph = Data(
        x=centroids[used],
        state_x=F.normalize(cluster_means(state_latents, node, len(used))[0], dim=-1),
        pos=cluster_means(positions, node, len(used))[0],
        masked=torch.tensor(config.latents != "full"),
    )
    if config.latents == "none":
        graph.key, graph.x = graph.x, cluster_means(latents, node, len(used))[0]
    graph.exposure = exposure(graph.pos, positions, config.clearance)

    before, after = _moves(node, trajectories["episode"], config.span)
    walked = torch.stack([node[before], node[after]])
    _, edge, counts = distinct_edges(walked, len(used))
    common = counts[edge] >= config.min_count
    before, walked = before[common], walked[:, common]
    candidates = walked if config.directed else torch.cat([walked, walked.flip(0)], dim=1)
    graph.edge_index, edge, _ = distinct_edges(candidates, len(used))
    graph.edge_action, graph.edge_count = cluster_means(
        trajectories["action"][before], edge[: walked.shape[1]], graph.num_edges
    )
    graph.edge_weight = edge_weights(graph, graph.edge_index, config)
    graph.imagined = torch.zeros_like(graph.edge_count, dtype=torch.bool)
    return graph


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
    """`Data.edge_subgraph` tells the fields of edges by their length, which others can share."""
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
    graph = _extended(graph, _edge_fields(graph), values | {"imagined": weight >= 0})
    graph.edge_index = torch.cat([graph.edge_index, edges], dim=1)
    return graph


def _extended(graph: Data, fields: list[str], values: dict[str, Tensor]) -> Data:
    count, graph = len(next(iter(values.values()))), graph.clone()
    for name in fields:
        zeros = graph[name].new_zeros(count, *graph[name].shape[1:])
        graph[name] = torch.cat([graph[name], values.get(name, zeros)])
    return graph


def edge_lengths(graph: Data, edge_index: Tensor) -> Tensor:
    return (graph.pos[edge_index[0]] - graph.pos[edge_index[1]]).norm(dim=-1)


def bridge_numbers(graph: Data) -> Tensor:
    """[nodes]: `bridge`, which a graph that was never bridged lacks."""
    return graph.bridge if "bridge" in graph else graph.pos.new_zeros(len(graph.pos)).long()


def crossings(graph: Data) -> Tensor:
    """[edges]: a label that the edges of one bridge share, as do an edge and its reverse."""
    bridge = bridge_numbers(graph)[graph.edge_index].amax(0)
    pair = distinct_edges(graph.edge_index.sort(dim=0).values, graph.num_nodes)[1]
    return torch.where(bridge > 0, -bridge, pair)


def _moves(node: Tensor, episode: Tensor, span: int) -> tuple[Tensor, Tensor]:
    """The pairs of rows in one episode, up to `span` steps apart, where the first row is a
    node's last before it is left, and the second is another node's first."""
    leaving = ((episode.diff() == 0) & (node.diff() != 0)).nonzero()[:, 0]
    before, after = [], []
    for skipped in range(min(span, len(leaving))):
        first, second = leaving[: len(leaving) - skipped], leaving[skipped:] + 1
        kept = (second - first <= span) & (episode[first] == episode[second])
        kept &= node[first] != node[second]
        before.append(first[kept])
        after.append(second[kept])
    return torch.cat([leaving[:0], *before]), torch.cat([leaving[:0], *after])


def distinct_edges(edge_index: Tensor, nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct edges in order, which of them each given edge is, and how often each occurs."""
    keys = edge_index[0] * nodes + edge_index[1]
    keys, which, counts = keys.unique(return_inverse=True, return_counts=True)
    return torch.stack([keys // nodes, keys % nodes]), which, counts


def edge_weights(graph: Data, edge_index: Tensor, config: GraphConfig) -> Tensor:
    length = edge_lengths(graph, edge_index).clamp(min=_MIN_WEIGHT)
    if config.weights == "unit":
        return torch.ones_like(length)
    on_bridge = bridge_numbers(graph)[edge_index].any(0)  # what exposes it is the gap, not a wall
    return length * (1 + config.exposure_cost * graph.exposure[edge_index].mean(0) * ~on_bridge)


def exposure(points: Tensor, visited: Tensor, radius: float) -> Tensor:
    """For each point, the share of the grid cells within `radius` that hold no visited position.

    Shortest paths cut corners, and a body is wider than its centre. Where the data never went is
    the learner's only sign of a wall.
    """
    size = radius / _EXPOSURE_CELLS
    origin = visited.amin(0) - 2 * radius
    extent = ((visited.amax(0) + 2 * radius - origin) / size).long() + 1
    strides = extent.cumprod(0) // extent

    def cell(positions: Tensor) -> Tensor:
        return (((positions - origin) / size).long() * strides).sum(-1)

    axis = torch.arange(-_EXPOSURE_CELLS, _EXPOSURE_CELLS + 1, device=points.device)
    offsets = torch.cartesian_prod(*[axis] * points.shape[1]).view(-1, points.shape[1])
    disc = (offsets[offsets.square().sum(-1) <= _EXPOSURE_CELLS**2] * strides).sum(-1)
    return 1 - torch.isin(cell(points)[:, None] + disc, cell(visited).unique()).float().mean(1)


def graph_from_tensors(tensors: dict[str, Tensor]) -> Data:
    return Data(**{name: tensor.clone() for name, tensor in tensors.items()})
