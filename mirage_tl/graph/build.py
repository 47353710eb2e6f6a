"""The latent graph: clusters as nodes, and observed transitions as edges (section 3.3).

The graph is a torch-geometric `Data` with

    x            [nodes, latent]  centroids
    state_x      [nodes, latent]  the direction of the members' mean whole-state latent
    observation  [nodes, ...]     that of the member nearest the centroid
    pos          [nodes, goal]    the members' mean position, if states have one
    edge_index   [2, edges]       directed
    edge_weight  [edges]          the planner's routes are the shortest paths over these
    edge_count   [edges]          how often the edge was walked in this direction
    edge_action  [edges, action]  the mean action that set out along it
    imagined     [edges]          nobody walked it in this direction
    masked       []               whether `x` holds the latents of goals, not of whole states
    directed     []               whether no reverse may be imagined
    unit_weights []               whether an edge costs 1, not its length
    key          [nodes, goal]    centres in goal space, only if nodes are found there

Edits and execution feedback may add

    exposure     [nodes]          the share of the space around a node that no data reached
    surcharge    [nodes]          edges here cost their length times 1 + this
    bridge       [nodes]          0, or the number of the bridge that a new node belongs to.
                                  By default, execution feedback tests a graph that has this field
    refused      [n, 2, goal]     the ends of proposals that the forward ensemble rejected
    failed       [n, 2, goal]     the ends of imagined edges and bridges that could not be walked
    jump         [edges]          taken by going to its source, as into a teleport
    toll         [edges]          the part of `edge_weight` that keeps routes off unconfirmed edges
    confirmed    [edges]          imagined, and then walked
    attempts     [edges]          under execution feedback
    successes    [edges]
    prior_weight [edges]          the cost before any feedback
"""

from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.blocks import in_blocks
from mirage_tl.data.datasets import unbroken
from mirage_tl.data.trajectories import Encodes, goals_as_seen, goals_of
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.graph.edits import bridge_numbers, distinct_edges, edge_weights, with_new_edges
from mirage_tl.graph.kmeans import cluster_means, kmeans, nearest
from mirage_tl.graph.metric import Metric
from mirage_tl.graph.unconfirmed import with_tolls
from mirage_tl.parts.base import Stage
from mirage_tl.parts.values import AUTO, MAX_NODES, Auto, Count

_FEWEST_NODES, _NODES_PER_CELL, _STATES_PER_NODE = 400, 25, 8
_EVEN_ITERATIONS = 3  # enough to settle, and too few to drift
_BLOCK = 2**16  # rows


class GraphBuilder(Stage):
    """Clusters the data's latents by k-means, and joins the clusters that it moves between."""

    nodes: Auto[Annotated[Count, Field(ge=2, le=MAX_NODES)]] = AUTO
    """K of k-means. `auto` is 25 for each cell of area, from 400 up, if the data has 8 for each."""
    latents: Literal["masked", "full", "none"] = "masked"
    """Cluster the latents of positions alone, or of whole states, or plain goal space."""
    iterations: Count = 25
    """Iterations of k-means."""
    even: Auto[bool] = AUTO
    """Start from clusters of positions, so that nodes do not crowd where the robot is slow. `auto`
    does so for data that was recorded elsewhere."""
    span: Count = 8
    """An edge joins nodes visited within this many steps. Above 1, routes are straighter."""
    min_count: Count = 1
    """An edge must be walked this often, so that one misread state makes none."""
    directed: bool = False
    """Imagine no way back where the data goes only one way."""
    weights: Literal["distance", "unit"] = "distance"
    """An edge costs the metric's distance between its nodes, or 1."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        nodes = min(max(_FEWEST_NODES, round(_NODES_PER_CELL * specs.cells)), MAX_NODES)
        if specs.states:
            nodes = max(2, min(nodes, specs.states // _STATES_PER_NODE))
        return {"nodes": nodes, "even": specs.recorded_elsewhere and specs.has_position}

    def check(self, specs: Specs, collect_states: int) -> None:
        if self.nodes > (states := specs.states or collect_states):
            raise InputError(f"graph.nodes ({self.nodes}) is more than the {states} states")

    def build(
        self, trajectories: TensorDict, encoder: Encodes, metric: Metric, device: Any = "cpu"
    ) -> Data:
        """The observed graph, and any ways back that it lacks.

        Empty clusters are dropped, and no edge spans a teleport.
        """
        if len(trajectories) < self.nodes:
            raise InputError(
                f"graph.nodes ({self.nodes}) is more than the {len(trajectories)} states"
            )
        trajectories = trajectories.to(device)
        graph, node = self._cluster(trajectories, encoder)
        before, after = _moves(node, unbroken(trajectories), self.span)
        walked = torch.stack([node[before], node[after]])
        _, edge, counts = distinct_edges(walked, graph.num_nodes)
        common = counts[edge] >= self.min_count
        before, walked = before[common], walked[:, common]
        graph.edge_index, edge, _ = distinct_edges(walked, graph.num_nodes)
        graph.edge_action, graph.edge_count = cluster_means(
            trajectories["action"][before], edge, graph.num_edges
        )
        graph.imagined = torch.zeros_like(graph.edge_count, dtype=torch.bool)
        graph = self.weighted(graph, trajectories, metric)
        if not self.directed:
            walks = graph.edge_index[:, ~graph.jump] if "jump" in graph else graph.edge_index
            graph = with_new_edges(graph, walks.flip(0), 1.0, metric)
        if graph.imagined.any():
            graph.bridge = bridge_numbers(graph)  # so that execution feedback tries them
        return with_tolls(graph)

    def weighted(self, graph: Data, trajectories: TensorDict, metric: Metric) -> Data:
        """The graph of observed edges, with its `edge_weight`."""
        return graph.update({"edge_weight": edge_weights(graph, graph.edge_index, metric)})

    def centroids(self, points: Tensor, trajectories: TensorDict) -> Tensor:
        """[nodes, d], for the rows' [rows, d] points. Each row joins the nearest."""
        if not self.even:
            return kmeans(points, self.nodes, self.iterations)
        positions = goals_of(trajectories)
        cluster = nearest(positions, kmeans(positions, self.nodes, self.iterations))
        start = cluster_means(points, cluster, self.nodes)[0]
        return kmeans(points, self.nodes, _EVEN_ITERATIONS, start)

    def _cluster(self, trajectories: TensorDict, encoder: Encodes) -> tuple[Data, Tensor]:
        """The nodes, and which of them each row belongs to."""
        has_position = "achieved_goal" in trajectories
        masked = self.latents != "full" and has_position
        state_latents = encoder.encode_rows(trajectories)
        latents = encoder.encode_rows(trajectories, as_goals=True) if masked else state_latents
        points = latents
        if self.latents == "none":
            points = goals_as_seen(trajectories).flatten(1)
            points = points if points.is_floating_point() else points.float()
        centroids = self.centroids(points, trajectories)
        used, node = nearest(points, centroids).unique(return_inverse=True)
        graph = Data(
            x=centroids[used],
            state_x=F.normalize(cluster_means(state_latents, node, len(used))[0], dim=-1),
            observation=trajectories["observation"][_central_rows(points, centroids[used], node)],
            masked=torch.tensor(masked),
            directed=torch.tensor(self.directed),
            unit_weights=torch.tensor(self.weights == "unit"),
        )
        if has_position:
            graph.pos = cluster_means(trajectories["achieved_goal"], node, len(used))[0]
        if self.latents == "none":
            graph.key, graph.x = graph.x, cluster_means(latents, node, len(used))[0]
        return graph, node


def _central_rows(points: Tensor, centroids: Tensor, node: Tensor) -> Tensor:
    """[nodes]: for each centroid, the row of the nearest of its own points."""
    rows = torch.arange(len(points), device=points.device)
    gap = in_blocks(lambda each: (points[each] - centroids[node[each]]).norm(dim=-1), rows, _BLOCK)
    least = gap.new_zeros(len(centroids)).scatter_reduce(0, node, gap, "amin", include_self=False)
    central = rows[gap == least[node]]
    return rows.new_zeros(len(centroids)).scatter_reduce(0, node[central], central, "amax")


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
