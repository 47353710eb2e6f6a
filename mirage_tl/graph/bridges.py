"""Crossing the gaps in a graph: propose, check, choose, and lay new nodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.blocks import in_blocks
from mirage_tl.config import BridgingConfig, GraphConfig
from mirage_tl.graph.baselines import ranked_pairs
from mirage_tl.graph.build import (
    bridge_numbers,
    crossings,
    edge_lengths,
    edge_weights,
    keep_edges,
    with_imagined,
    with_nodes,
)
from mirage_tl.graph.paths import shortest_paths

_SECTORS = 24  # a node proposes to its nearest in each
_SLACK = 5 / 3  # strides by which a route may exceed the detour
_BODY = 1.7  # strides: proposals this near each other stand or fall together
_WALL = 1.5  # the doubt of a typical one
_OPENING = 4.0  # strides: about the width of a corridor's data
_ALONGSIDE = 0.5  # the cosine between two bridges that leave by one opening
_LAST_RESORT = 2.0  # times `max_doubt`
_RAMP = 3.0  # strides: a new node is joined to all that are this near
_HOP = 4.0  # strides: narrower than a wall and the body that it keeps away
_CHECKS_PER_STRIDE = 3
_COURSES_AT_ONCE = 4096


class Strides(Protocol):
    def propose(self, nodes: Tensor, pairs: Tensor, points: int) -> Tensor:
        """[n, points, goal]: a course for each of [2, n] pairs of the [nodes, goal] positions."""

    def doubt(self, courses: Tensor) -> Tensor:
        """[n]: 0 for a course that surely can be walked, and about 1 or more for a wall."""


@dataclass
class Bridger:
    """`describe` gives the fields of new nodes at [n, goal] positions, which are `stride` apart."""

    models: Strides
    describe: Callable[[Tensor], dict[str, Tensor]]
    stride: float
    config: BridgingConfig
    costs: GraphConfig

    def __call__(self, graph: Data, budget: int | None = None) -> Data:
        """A copy with bridges wherever it needs them, except where one has `failed` before.

        A baseline adds at most `budget`, or its setting, or as many as the models would.
        """
        route = _route_lengths(graph)
        wanted = self._wanted(graph, route)
        pairs = _facing_pairs(graph, wanted, self.costs.directed)
        doubt = _pooled(graph, pairs, self._doubt(graph, pairs), _BODY * self.stride)
        chosen = self._choose(graph, route, pairs, doubt)

        if self.config.method == "checked":
            refused = (doubt > self.config.max_doubt).index_fill(0, chosen, False)
            graph = _with_refused(graph, pairs[:, refused])
            pairs, doubt, course = pairs[:, chosen], doubt[chosen], self.models.propose
        else:
            budget = next(n for n in (budget, self.config.budget, len(chosen)) if n is not None)
            pairs = ranked_pairs(graph, wanted, self.config)
            pairs = pairs[:, self._needed(graph, route, pairs, most=budget)]
            doubt, course = graph.pos.new_zeros(pairs.shape[1]), _straight
        nodes = graph.pos[bridge_numbers(graph) == 0]  # new nodes always come after these
        for pair, cost in zip(pairs.T, 1 + doubt, strict=True):
            links = math.ceil(float(edge_lengths(graph, pair)) / self.stride)
            points = course(nodes, pair[:, None], max(1, links) + 1)[0, 1:-1]
            graph = self._with_bridge(graph, pair, points, cost)
        return graph

    def without_doubtful(self, graph: Data) -> Data:
        """A copy without the imagined edges that the ensemble rejects, or that are no short hop."""
        edges = graph.edge_index[:, graph.imagined]
        doubtful = self._doubt(graph, edges, _straight) > self.config.max_doubt
        doubtful |= edge_lengths(graph, edges) > _HOP * self.stride  # no few steps go so far
        kept = ~graph.imagined.masked_scatter(graph.imagined, doubtful)
        return _with_refused(keep_edges(graph, kept), edges[:, doubtful])

    def _is_detour(self, route: Tensor, length: Tensor) -> Tensor:
        return route > self.config.detour * length + _SLACK * self.stride

    def _wanted(self, graph: Data, route: Tensor) -> Tensor:
        """[from, to]: the pairs of observed nodes that a bridge could bring much nearer."""
        length, observed = torch.cdist(graph.pos, graph.pos), bridge_numbers(graph) == 0
        wanted = self._is_detour(route, length) & (length <= self.config.max_length)
        wanted &= observed & observed[:, None]
        for ends in graph.failed if "failed" in graph else ():
            start, end = torch.cdist(ends, graph.pos) <= self.stride
            again = start[:, None] & end
            wanted &= ~(again if self.costs.directed else again | again.T)
        return wanted

    def _doubt(
        self,
        graph: Data,
        pairs: Tensor,
        course: Callable[[Tensor, Tensor, int], Tensor] | None = None,
    ) -> Tensor:
        if not pairs.shape[1]:
            return graph.pos.new_zeros(0)
        longest = float(edge_lengths(graph, pairs).max())
        points = 2 + int(_CHECKS_PER_STRIDE * longest / self.stride)
        nodes, course = graph.pos[bridge_numbers(graph) == 0], course or self.models.propose
        return in_blocks(
            lambda block: self.models.doubt(course(nodes, block.T, points)),
            pairs.T,
            _COURSES_AT_ONCE,
        )

    def _choose(self, graph: Data, route: Tensor, pairs: Tensor, doubt: Tensor) -> Tensor:
        """The proposals to build: short, sure and central ones first.

        A shortcut must be beyond doubt. Where there is no route at all, less is at stake, and
        a short hop is tried whatever the doubt: sparse data shows nobody heading that way.
        """
        length = edge_lengths(graph, pairs)
        order = (length * (1 + doubt) * (1 + graph.exposure[pairs].mean(0))).argsort()
        worth_trying = doubt <= _LAST_RESORT * self.config.max_doubt
        order = order[(worth_trying | (length <= _HOP * self.stride))[order]]
        sure = doubt[order] <= self.config.max_doubt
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
                first = self._middle(ends, first, needed & sure)
            chosen.append(first)
            a, b = start[first], end[first]
            for side, (i, j) in enumerate([(a, b)] if self.costs.directed else [(a, b), (b, a)]):
                route = route.minimum(route[:, i, None] + length[first] + route[j])
                beside = self._beside(ends, side, first)
                sure = sure & ~(beside[0] if self.costs.directed else beside.any(0))
        return chosen

    def _beside(self, ends: Tensor, side: int, pair: int) -> Tensor:
        """[2, n]: which of these ends leave by the same opening as one side of a pair."""
        outwards = F.normalize(ends.flip(0) - ends, dim=-1)
        near = (ends - ends[side, pair]).norm(dim=-1) < _OPENING * self.stride
        return near & (outwards @ outwards[side, pair] > _ALONGSIDE)

    def _middle(self, ends: Tensor, pair: int, eligible: Tensor) -> int:
        """Of the eligible pairs that join the same two openings as this one, the most central."""
        start, end = self._beside(ends, 0, pair), self._beside(ends, 1, pair)
        turned = start[1] & end[0] & (not self.costs.directed)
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
        values = {"pos": points, "bridge": (numbers.max() + 1).expand(len(points))}
        graph = with_nodes(
            graph.clone().update({"bridge": numbers}), values | self.describe(points)
        )
        chain = torch.cat([pair[:1], torch.arange(first, graph.num_nodes).to(pair), pair[1:]])
        edges = torch.stack([chain[:-1], chain[1:]])
        if not self.costs.directed:  # ramps let routes on and off it without visiting its ends
            near = torch.cdist(points, graph.pos[:first]) <= _RAMP * self.stride
            near[:1, pair[0]] = near[-1:, pair[1]] = False
            new, old = near.nonzero().T
            edges = torch.cat([edges, torch.stack([first + new, old])], dim=1)
            edges = torch.cat([edges, edges.flip(0)], dim=1)
        return with_imagined(graph, edges, cost * edge_weights(graph, edges, self.costs))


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


def _pooled(graph: Data, pairs: Tensor, doubt: Tensor, radius: float) -> Tensor:
    """The mean doubt of the proposals that run alongside each, and of one that meets a wall.

    Of hundreds, one is always lucky. A real opening is wide, and has many.
    """
    ends = graph.pos[pairs.T]
    both_ways, doubts = torch.cat([ends, ends.flip(1)]).flatten(1), doubt.repeat(2)

    def mean_alongside(block: Tensor) -> Tensor:
        near = (torch.cdist(block, both_ways) <= radius).float()
        return (near @ doubts + _WALL) / (near.sum(1) + 1)

    return in_blocks(mean_alongside, ends.flatten(1), _COURSES_AT_ONCE // 16)


def _straight(nodes: Tensor, pairs: Tensor, points: int) -> Tensor:
    start, end = nodes[pairs][:, :, None]
    return torch.lerp(start, end, torch.linspace(0, 1, points).to(nodes)[:, None])


def _with_refused(graph: Data, pairs: Tensor) -> Data:
    ends = graph.pos[pairs.T]
    ends = torch.cat([graph.refused, ends]) if "refused" in graph else ends
    return graph.clone().update({"refused": ends.unique(dim=0) if len(ends) else ends})
