"""Crossing the gaps in a graph: propose, check, choose, and lay new nodes."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Protocol, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.blocks import in_blocks
from mirage_tl.data.trajectories import Encodes
from mirage_tl.envs.specs import Specs
from mirage_tl.graph.edits import (
    against_traffic,
    bridge_numbers,
    crossings,
    edge_weights,
    is_reverse,
    keep_edges,
    with_imagined,
    with_new_edges,
    with_nodes,
)
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.metric import Euclidean, Metric, all_distances
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.maze.baselines import proximity_library, ranked_pairs
from mirage_tl.parts.base import Stage
from mirage_tl.parts.values import AUTO, Auto, Count, Positive, Whole
from mirage_tl.transforms.view import View

edge_lengths = Euclidean().lengths

_SECTORS = 24  # a node proposes to its nearest in each
_SLACK = 5 / 3  # strides by which a route may exceed the detour
_BODY = 1.7  # strides: proposals this near each other stand or fall together
_WALL = 1.5  # the uncertainty of a typical one
_OPENING = 4.0  # strides: about the width of a corridor's data
_ALONGSIDE = 0.5  # the cosine between two bridges that leave by one opening
_LAST_RESORT = 2.0  # times `max_doubt`
_RAMP = 3.0  # strides: a new node is joined to all that are this near
_HOP = 4.0  # strides: narrower than a wall and the body that it keeps away
_CHECKS_PER_STRIDE = 3
_COURSES_AT_ONCE = 4096


class MultiStep(Protocol):
    length: float  # of a stride

    def propose(self, nodes: Tensor, pairs: Tensor, points: int) -> Tensor:
        """[n, points, goal]: a course for each of [2, n] pairs of the [nodes, goal] positions."""

    def uncertainty(self, courses: Tensor) -> Tensor:
        """[n]: 0 for a course that surely can be walked, and about 1 or more for a wall."""


class Bridger(Stage):
    """A graph edit that lays chains of new nodes across the gaps in a planar graph."""

    stored = False

    method: Literal["checked", "paper", "random", "nearest", "knn", "radius"] = "checked"
    """How `imagination.inverse` crosses gaps: by proposals that the forward ensemble checks, by
    the paper's unchecked waypoints, or by a baseline. `knn` and `radius` need torch-cluster."""
    max_length: Auto[Positive] = AUTO
    """The longest bridge. `auto` is 10 m."""
    detour: Annotated[Positive, Field(ge=1)] = 2.0
    """Two nodes need a bridge if their route is this many times as long, and a metre more."""
    max_doubt: Positive = 0.5
    """The most uncertainty that a shortcut may have: the ensemble's miss plus its disagreement. It
    is doubled for a bridge between nodes that have no route at all."""
    budget: Whole | None = None
    """The most bridges that a baseline adds. By default, as many as `checked` would."""
    space: Literal["latent", "position"] = "latent"
    """Where `nearest`, `knn` and `radius` measure distance."""
    neighbours: Annotated[Count, Field(lt=100)] = 32
    """k, for `knn`."""
    radius: Positive = 1.0
    """The limit on that distance, for `radius`."""
    planted: tuple[tuple[float, float, float, float], ...] = ()
    """Unchecked edges to test feedback with: each joins the nodes nearest (x, y) and (x', y')."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        return {"max_length": 10.0 * specs.scale}

    def applies(self) -> bool:
        return self.method != "paper"

    def check(self) -> None:
        proximity_library(self.method)

    def build(
        self, strides: MultiStep, encoder: Encodes, metric: Metric, view: View | None = None
    ) -> Self:
        """Itself, ready to be called. The encoder gives the new nodes their latents."""
        self.model, self.stride, self.encoder, self.metric = (
            strides,
            strides.length,
            encoder,
            metric,
        )
        self.sensor = view.sensor("bridges") if view else torch.nn.Identity()
        return self

    def __call__(self, graph: Data, budget: int | None = None) -> Data:
        """A copy with bridges wherever it needs them, except where one has `failed` before.

        A baseline adds at most `budget`, or its setting, or as many as the models would.
        """
        route = _route_lengths(graph)
        wanted = self._wanted(graph, route)
        pairs = _facing_pairs(graph, wanted, graph.directed)
        uncertainty = _pooled(graph, pairs, self._uncertainty(graph, pairs), _BODY * self.stride)
        chosen = self._choose(graph, route, pairs, uncertainty)

        if self.method == "checked":
            refused = (uncertainty > self.max_doubt).index_fill(0, chosen, False)
            graph = _with_refused(graph, pairs[:, refused])
            pairs, uncertainty, course = pairs[:, chosen], uncertainty[chosen], self.model.propose
        else:
            budget = next(n for n in (budget, self.budget, len(chosen)) if n is not None)
            points = graph.x if self.space == "latent" else graph.pos
            pairs = ranked_pairs(points, wanted, self.method, self.neighbours, self.radius)
            pairs = pairs[:, self._needed(graph, route, pairs, most=budget)]
            uncertainty, course = graph.x.new_zeros(pairs.shape[1]), _straight
        nodes = graph.pos[bridge_numbers(graph) == 0]  # new nodes always come after these
        for pair, cost in zip(pairs.T, 1 + uncertainty, strict=True):
            links = math.ceil(float(edge_lengths(graph, pair)) / self.stride)
            points = course(nodes, pair[:, None], max(1, links) + 1)[0, 1:-1]
            graph = self._with_bridge(graph, pair, points, cost)
        return graph

    def without_uncertain(self, graph: Data) -> Data:
        """A copy without the imagined edges that the ensemble rejects, or that are no short hop.

        The reverse of an observed edge stays: the data shows that no wall is in its way.
        """
        checked = graph.imagined & ~is_reverse(graph, graph.edge_index)
        edges = graph.edge_index[:, checked]
        uncertain = self._uncertainty(graph, edges, _straight) > self.max_doubt
        uncertain |= edge_lengths(graph, edges) > _HOP * self.stride  # no few steps go so far
        kept = ~checked.masked_scatter(checked, uncertain)
        return _with_refused(keep_edges(graph, kept), edges[:, uncertain])

    def _is_detour(self, route: Tensor, length: Tensor) -> Tensor:
        return route > self.detour * length + _SLACK * self.stride

    def _wanted(self, graph: Data, route: Tensor) -> Tensor:
        """[from, to]: the pairs of observed nodes that a bridge could bring much nearer."""
        length, observed = all_distances(graph.pos, graph.pos), bridge_numbers(graph) == 0
        wanted = self._is_detour(route, length) & (length <= self.max_length)
        wanted &= observed & observed[:, None]
        if graph.directed:
            wanted &= ~against_traffic(graph, self.metric)
        for ends in graph.failed if "failed" in graph else ():
            start, end = all_distances(ends, graph.pos) <= self.stride
            again = start[:, None] & end
            wanted &= ~(again if graph.directed else again | again.T)
        return wanted

    def _uncertainty(
        self,
        graph: Data,
        pairs: Tensor,
        course: Callable[[Tensor, Tensor, int], Tensor] | None = None,
    ) -> Tensor:
        if not pairs.shape[1]:
            return graph.x.new_zeros(0)
        longest = float(edge_lengths(graph, pairs).max())
        points = 2 + int(_CHECKS_PER_STRIDE * longest / self.stride)
        nodes, course = graph.pos[bridge_numbers(graph) == 0], course or self.model.propose
        return in_blocks(
            lambda block: self.model.uncertainty(course(nodes, block.T, points)),
            pairs.T,
            _COURSES_AT_ONCE,
        )

    def _choose(self, graph: Data, route: Tensor, pairs: Tensor, uncertainty: Tensor) -> Tensor:
        """The proposals to build: short, sure and central ones first.

        A shortcut must be nearly certain. Where there is no route at all, less is at stake, and
        a short hop is tried whatever the uncertainty: sparse data shows nobody heading that way.
        """
        length = edge_lengths(graph, pairs)
        order = (length * (1 + uncertainty) * (1 + graph.exposure[pairs].mean(0))).argsort()
        worth_trying = uncertainty <= _LAST_RESORT * self.max_doubt
        order = order[(worth_trying | (length <= _HOP * self.stride))[order]]
        sure = uncertainty[order] <= self.max_doubt
        return order[self._needed(graph, route, pairs[:, order], sure)]

    def _needed(
        self,
        graph: Data,
        route: Tensor,
        pairs: Tensor,
        sure: Tensor | None = None,
        most: float = math.inf,
    ) -> list[int]:
        """Which of the pairs to join, in order: each one that those before leave a detour.

        A pair that is not `sure` is joined only where there is no route. So is one that sets out
        beside a bridge, since an opening leads to one place, and slants from it lead into walls.
        """
        length, ends = edge_lengths(graph, pairs), graph.pos[pairs]  # ends: [2, n, goal]
        nodes, (start, end) = pairs.unique(return_inverse=True)
        route, chosen = route[nodes[:, None], nodes], list[int]()
        centred = sure is not None
        sure = torch.ones_like(length, dtype=torch.bool) if sure is None else sure
        while len(chosen) < most:
            now = route[start, end]
            if not (needed := now.isinf() | (sure & self._is_detour(now, length))).any():
                break
            first = int(needed.byte().argmax())
            if centred and sure[first]:
                first = self._middle(ends, first, needed & sure, bool(graph.directed))
            chosen.append(first)
            a, b = start[first], end[first]
            for side, (i, j) in enumerate([(a, b)] if graph.directed else [(a, b), (b, a)]):
                route = route.minimum(route[:, i, None] + length[first] + route[j])
                beside = self._beside(ends, side, first)
                sure = sure & ~(beside[0] if graph.directed else beside.any(0))
        return chosen

    def _beside(self, ends: Tensor, side: int, pair: int) -> Tensor:
        """[2, n]: which of these ends leave by the same opening as one side of a pair."""
        outwards = F.normalize(ends.flip(0) - ends, dim=-1)
        near = (ends - ends[side, pair]).norm(dim=-1) < _OPENING * self.stride
        return near & (outwards @ outwards[side, pair] > _ALONGSIDE)

    def _middle(self, ends: Tensor, pair: int, eligible: Tensor, directed: bool) -> int:
        """Of the eligible pairs that join the same two openings as this one, the most central."""
        start, end = self._beside(ends, 0, pair), self._beside(ends, 1, pair)
        turned = start[1] & end[0] & (not directed)
        length = (ends[0] - ends[1]).norm(dim=-1)
        eligible = eligible & (length <= length[pair] + self.stride)
        eligible &= (start[0] & end[1]) | turned
        eligible[pair] = True  # two nodes at one position have no heading, even beside themselves
        peers = eligible.nonzero()[:, 0]
        ends = torch.where(turned[:, None], ends.flip(0), ends)[:, peers]
        middle = (ends.amax(1, keepdim=True) + ends.amin(1, keepdim=True)) / 2
        return int(peers[(ends - middle).square().sum((0, 2)).argmin()])

    def _with_bridge(self, graph: Data, pair: Tensor, points: Tensor, cost: Tensor) -> Data:
        numbers, first = bridge_numbers(graph), graph.num_nodes
        seen = self.sensor.to(points.device)(points)
        latents = self.encoder.encode_goal(seen)
        values = {"pos": points, "x": latents, "state_x": latents, "key": seen}
        values["bridge"] = (numbers.max() + 1).expand(len(points))
        if "observation" in graph:  # the data has no state there, so the nearest stands in
            values["observation"] = graph.observation[nearest(points, graph.pos)]
        graph = with_nodes(graph.clone().update({"bridge": numbers}), values)
        chain = torch.cat([pair[:1], torch.arange(first, graph.num_nodes).to(pair), pair[1:]])
        edges = torch.stack([chain[:-1], chain[1:]])
        if not graph.directed:  # ramps let routes on and off it without visiting its ends
            near = all_distances(points, graph.pos[:first]) <= _RAMP * self.stride
            near[:1, pair[0]] = near[-1:, pair[1]] = False
            new, old = near.nonzero().T
            edges = torch.cat([edges, torch.stack([first + new, old])], dim=1)
            edges = torch.cat([edges, edges.flip(0)], dim=1)
        return with_imagined(graph, edges, cost * edge_weights(graph, edges, self.metric))


def with_planted(graph: Data, ends: Any, metric: Metric) -> Data:
    """A copy with an unchecked edge for each (x, y, x', y'), which costs just its length."""
    edges = nearest(graph.pos.new_tensor(ends).view(-1, 2, 2), graph.pos).T
    graph = graph.clone()
    surcharge = graph.pop("surcharge") if "surcharge" in graph else None
    graph = with_new_edges(graph, edges[:, edges[0] != edges[1]], 1.0, metric)
    return graph.update({"surcharge": surcharge, "bridge": bridge_numbers(graph)})  # for feedback


def count_bridges(graph: Data) -> int:
    """The crossings that are imagined, each counted once however many edges it has."""
    return len(crossings(graph)[graph.imagined].unique())


def _route_lengths(graph: Data) -> Tensor:
    """[from, to], in metres."""
    lengths = edge_lengths(graph, graph.edge_index)
    return shortest_paths(graph.edge_index, lengths, graph.num_nodes)[0].T


def _facing_pairs(graph: Data, wanted: Tensor, directed: bool) -> Tensor:
    """[2, n]: the wanted pairs with no nearer node in about the same direction."""
    start = wanted.any(1).nonzero()[:, 0]
    offset = graph.pos - graph.pos[start, None]  # [start, nodes, 2]
    length = offset.norm(dim=-1).scatter(1, start[:, None], torch.inf)
    angle = torch.atan2(offset[..., 1], offset[..., 0])
    sector = (angle * _SECTORS / math.tau).round().long() % _SECTORS
    least = length.new_full((len(start), _SECTORS), torch.inf)
    facing = torch.zeros_like(wanted)
    facing[start] = length == least.scatter_reduce(1, sector, length, "amin").gather(1, sector)
    facing &= wanted
    return (facing if directed else (facing | facing.T).triu()).nonzero().T


def _pooled(graph: Data, pairs: Tensor, uncertainty: Tensor, radius: float) -> Tensor:
    """The mean uncertainty of the proposals that run alongside each, and of one that meets a wall.

    The minimum of many noisy estimates is biased low, and their mean is not. A real opening is
    wide, and so has many proposals.
    """
    ends = graph.pos[pairs.T]
    both_ways, uncertainties = torch.cat([ends, ends.flip(1)]).flatten(1), uncertainty.repeat(2)

    def mean_alongside(block: Tensor) -> Tensor:
        near = (all_distances(block, both_ways) <= radius).float()
        return (near @ uncertainties + _WALL) / (near.sum(1) + 1)

    return in_blocks(mean_alongside, ends.flatten(1), _COURSES_AT_ONCE // 16)


def _straight(nodes: Tensor, pairs: Tensor, points: int) -> Tensor:
    start, end = nodes[pairs][:, :, None]
    return torch.lerp(start, end, torch.linspace(0, 1, points).to(nodes)[:, None])


def _with_refused(graph: Data, pairs: Tensor) -> Data:
    ends = graph.pos[pairs.T]
    ends = torch.cat([graph.refused, ends]) if "refused" in graph else ends
    return graph.clone().update({"refused": ends.unique(dim=0) if len(ends) else ends})
