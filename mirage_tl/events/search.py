"""Searching for a sequence of events, over states that the world models imagine."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from mirage_tl.blocks import in_blocks
from mirage_tl.events.space import EventSpace

DOUBTFUL, IMPOSSIBLE = -1.0, -4.0  # log-odds
_DOUBT_COST = 3.0  # events, for each unit of log-odds below DOUBTFUL
_LEFT_COST = 4.0  # for each tolerance by which a plan leaves an object out of place
_PRIOR_COST = 0.01  # for each unit of the inverse model's surprise, so it only breaks ties
_EDGES_AT_ONCE = 2**14
_EXPANDED_AT_ONCE = 2**13
_TIED = 0.5  # nodes whose estimates lie this close to the least are expanded together
_AGREEING = 0.9  # of the sampled states, for two kinds to count as independent
_MAX_ORDER = 8


class Plan(NamedTuple):
    """A sequence of n events."""

    kinds: Tensor
    """[n]"""
    targets: Tensor
    """[n, axes]"""
    states: Tensor
    """[n + 1, state]: the first, and the one that each event should lead to."""
    costs: Tensor
    """[n]: 1 for each event, and more for one that the forward model doubts."""
    is_complete: bool
    """Whether it reaches the goal by possible events. If not, it is the best that was found."""
    imagined: int
    """The states that the search made."""


def event_cost(odds: Tensor) -> Tensor:
    return 1 + _DOUBT_COST * (DOUBTFUL - odds).relu()


class Search(nn.Module):
    """A subclass says which events to take, in `events`.

    Args:
        forward_model: From states, kinds and targets to next states and log-odds.
        inverse_model: From states and goals to the scores of its `targets`.
    """

    def __init__(self, forward_model: Any, inverse_model: Any) -> None:
        super().__init__()
        self.forward_model, self.inverse_model = forward_model, inverse_model

    @property
    def space(self) -> EventSpace:
        return self.forward_model.space

    def events(self, start: Tensor, goal: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor, int]:
        """The [n] kinds and [n, axes] targets of a plan, and the number of states imagined."""
        raise NotImplementedError

    @torch.no_grad()
    def forward(self, start: Tensor, goal: Tensor, penalty: Tensor | None = None) -> Plan:
        """The plan between two [state] values. A [kinds] `penalty` is added for the first event."""
        penalty = start.new_zeros(self.space.kinds) if penalty is None else penalty
        kinds, targets, imagined = self.events(start, goal, penalty)
        states, odds = [start[None]], [start.new_zeros(0)]
        for kind, target in (
            zip(kinds.split(1), targets.split(1), strict=False) if len(kinds) else ()
        ):
            state, each = self.forward_model(states[-1], kind, target)
            states.append(state)
            odds.append(each)
        all_odds, arrives = torch.cat(odds), not self.space.differences(states[-1], goal)
        is_complete = arrives and bool((all_odds > IMPOSSIBLE).all())
        return Plan(kinds, targets, torch.cat(states), event_cost(all_odds), is_complete, imagined)

    def step(self, states: Tensor, kinds: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The forward model, in bounded memory."""

        def job(rows: Tensor) -> Tensor:
            after, odds = self.forward_model(states[rows], kinds[rows], targets[rows])
            return torch.cat([after, odds[:, None]], dim=-1)

        both = in_blocks(job, torch.arange(len(kinds), device=kinds.device), _EDGES_AT_ONCE)
        return both[:, :-1], both[:, -1]


def state_keys(space: EventSpace, states: Tensor, with_places: bool = True) -> Tensor:
    """[n] hashes. States whose places share a cell, half a tolerance wide, have the same one."""
    cells = (space.places(states) * (2 * with_places / space.tolerance)).round()
    values = space.join(cells, space.levels_of(states)).long()
    salt = torch.randint(2**62, (space.size,), generator=torch.Generator().manual_seed(0))
    return (values * salt.to(values.device)).sum(-1)  # which may wrap round


def _cheapest_of_each(keys: Tensor, costs: Tensor) -> Tensor:
    """The index of the least cost for each key, in the order of the keys."""
    by_cost = costs.argsort(stable=True)
    order = by_cost[keys[by_cost].argsort(stable=True)]
    return order[keys[order].diff(prepend=keys[order[:1]] - 1) != 0]


def _find(ordered: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each key is among sorted ones, of which there is at least one, and whether it is."""
    at = torch.searchsorted(ordered, keys).clamp(max=len(ordered) - 1)
    return at, ordered[at] == keys


class ImaginedSearch(Search):
    """A* in batches, over the events that the inverse model proposes.

    The forward model is first asked which kinds are *free*: they can always happen, undo themselves
    when repeated, and make no difference to any other event. Their order is then of no account, so
    the search meets in the middle. It starts from all that half of them make of the start, and ends
    at anything that the other half make of the goal. That takes about √n of the n states.

    A plan may leave an object a little out of place, where only unlikely events would mend that.

    Args:
        forward_model: As for `Search`.
        inverse_model: As for `Search`.
        nodes: The most states that are expanded, and the most that wait to be.
        proposals: The targets that are tried for each object. The goal's is always one of them.
    """

    def __init__(self, forward_model: Any, inverse_model: Any, nodes: int, proposals: int) -> None:
        super().__init__(forward_model, inverse_model)
        self.nodes, self.proposals = nodes, proposals
        self._halves: tuple[dict[int, int], dict[int, int]] = {}, {}  # from kinds to their orders
        for kind, order in self._free_kinds().items():
            half = min(self._halves, key=lambda each: math.prod(each.values()))
            if math.prod(half.values()) * order <= nodes // 2:
                half[kind] = order
        free = {*self._halves[0], *self._halves[1]}
        self._searched = [k for k, n in enumerate(self.space.kind_counts) if n and k not in free]

    def _everywhere(self, states: Tensor, kind: int) -> tuple[Tensor, Tensor]:
        """One kind of event in every state. An object goes to each of its usual places in turn."""
        space, rows = self.space, torch.arange(len(states), device=states.device)
        targets = states.new_zeros(len(states), space.axes)
        if kind < space.objects:
            targets = space.usual_places[kind, rows % space.usual_places.shape[1]]
        return self.step(states, torch.full_like(rows, kind), targets)

    @torch.no_grad()
    def _free_kinds(self) -> dict[int, int]:
        """For each free kind, how many of its events in a row change nothing."""
        space, states = self.space, self.space.examples
        after, odds = zip(
            *(self._everywhere(states, kind) for kind in range(space.kinds)), strict=True
        )

        def mostly(holds: Tensor) -> bool:
            return bool(holds.float().mean() >= _AGREEING)

        def is_independent(kind: int, other: int) -> bool:
            one_way, later_odds = self._everywhere(after[kind], other)
            other_way = self._everywhere(after[other], kind)[0]
            is_as_likely = (event_cost(later_odds) - event_cost(odds[other])).abs() < 1
            return mostly((space.differences(one_way, other_way) == 0) & is_as_likely)

        orders = {}
        for kind in range(space.objects, space.kinds):
            others = (other for other in range(space.kinds) if other != kind)
            if mostly(odds[kind] > DOUBTFUL) and all(is_independent(kind, k) for k in others):
                repeated = after[kind]
                for order in range(2, _MAX_ORDER + 1):
                    repeated = self._everywhere(repeated, kind)[0]
                    if mostly(space.differences(repeated, states) == 0):
                        orders[kind] = order
                        break
        return orders

    def _orbit(self, state: Tensor, orders: dict[int, int]) -> tuple[Tensor, Tensor]:
        """The [n, state] that these kinds make of a state, and the [n, kinds] events of each."""
        states = state[None]
        counts = torch.zeros(1, self.space.kinds, dtype=torch.uint8, device=state.device)
        for kind, order in orders.items():
            layers, size = [states], len(states)
            for _ in range(1, order):
                layers.append(self._everywhere(layers[-1], kind)[0])
            states, counts = torch.cat(layers), counts.repeat(order, 1)
            counts[:, kind] = torch.arange(len(states), device=state.device) // size
        return states, counts

    def events(self, start: Tensor, goal: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor, int]:
        space = self.space
        sources, first = self._orbit(start, self._halves[0])
        ends, last = self._orbit(goal, self._halves[1])
        for kind, order in self._halves[1].items():  # the rest of each cycle leads back
            last[:, kind] = (order - last[:, kind]) % order
        end_keys, end_costs = state_keys(space, ends, with_places=False), last.sum(-1).float()
        kept = _cheapest_of_each(end_keys, end_costs)
        end_keys, end_costs, last = end_keys[kept], end_costs[kept], last[kept]
        is_fixed = ~space.switched(ends, goal).any(0)

        def estimate(states: Tensor) -> Tensor:
            switched = (space.switched(states, goal) & is_fixed).sum(-1)
            return space.misplaced(states, goal).sum(-1) + (switched / space.most_switched).ceil()

        def rest_of_way(states: Tensor) -> Tensor:
            at, is_end = _find(end_keys, state_keys(space, states, with_places=False))
            apart = (space.places(states) - space.places(goal)).norm(dim=-1) / space.tolerance
            left = _LEFT_COST * (apart * (apart > 1)).sum(-1)
            return (end_costs[at] + left).where(is_end, torch.inf)

        tree, best = self._grow(
            sources, first.sum(-1).float(), goal, penalty, estimate, rest_of_way
        )
        path = [best]
        while (parent := int(tree["parent"][path[0]])) >= 0:
            path.insert(0, parent)
        at, is_end = _find(end_keys, state_keys(space, tree["state"][[best]], with_places=False))
        counts = first[-1 - parent] + last[at[0]] * is_end
        free, hops = torch.repeat_interleave(counts.long()), tree[path][1:]
        targets = torch.cat([start.new_zeros(len(free), space.axes), hops["target"]])
        return torch.cat([free, hops["kind"]]), targets, len(tree) + len(ends)

    def _grow(
        self,
        sources: Tensor,
        costs: Tensor,
        goal: Tensor,
        penalty: Tensor,
        estimate: Callable[[Tensor], Tensor],
        rest_of_way: Callable[[Tensor], Tensor],
    ) -> tuple[TensorDict, int]:
        """The nodes that A* expands, and the one that ends the cheapest plan or else came nearest.

        A node's `parent` is another's index, or -1 - i for source i.
        """
        space, count = self.space, len(sources)
        origins = -1 - torch.arange(count, device=sources.device)
        waiting = self._nodes(sources, costs, estimate, origins, origins, sources[:, : space.axes])
        closed = waiting["key"][:0]  # sorted keys
        expanded, size, best, least = [], 0, 0, math.inf
        while len(waiting) and size < self.nodes:
            waiting = waiting[_cheapest_of_each(waiting["key"], waiting["total"])]
            waiting = waiting[waiting["total"].argsort(stable=True)[: self.nodes]]
            total = waiting["total"]
            if total[0] >= least - _TIED:
                break
            tied = int((total <= total[0] + _TIED).sum()) if self._searched else len(total)
            count = min(tied, _EXPANDED_AT_ONCE if self._searched else tied, self.nodes - size)
            batch, waiting = waiting[:count], waiting[count:]
            expanded.append(batch)
            cheapest, row = (batch["cost"] + rest_of_way(batch["state"].float())).min(0)
            if cheapest < least:
                best, least = size + int(row), float(cheapest)
            closed = torch.cat([closed, batch["key"]]).sort().values
            if self._searched and total[0] < least - _TIED:
                children = self._children(batch, size, goal, penalty, estimate)
                waiting = torch.cat([waiting, children[~_find(closed, children["key"])[1]]])
            size += count
        tree: TensorDict = torch.cat(expanded)
        if least == math.inf:
            left = in_blocks(lambda s: space.differences(s, goal), tree["state"], _EDGES_AT_ONCE)
            best = int(tree["cost"].where(left == left.min(), torch.inf).argmin())
        return tree, best

    def _nodes(
        self,
        states: Tensor,
        costs: Tensor,
        estimate: Callable[[Tensor], Tensor],
        parents: Tensor,
        kinds: Tensor,
        targets: Tensor,
    ) -> TensorDict:
        stored = states if self.space.objects else states.byte()
        values = {"state": stored, "key": state_keys(self.space, states), "cost": costs}
        values |= {"total": costs + estimate(states), "parent": parents}
        return TensorDict(values | {"kind": kinds, "target": targets}, [len(states)])

    def _children(
        self,
        batch: TensorDict,
        first: int,
        goal: Tensor,
        penalty: Tensor,
        estimate: Callable[[Tensor], Tensor],
    ) -> TensorDict:
        """Those of some nodes, which are numbered from `first`."""
        space, states = self.space, batch["state"].float()
        scores = self.inverse_model(states, goal.expand_as(states))[:, self._searched]
        usual = scores[..., 1:].topk(min(self.proposals, scores.shape[-1]) - 1).indices
        is_proposed = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, 1 + usual, True)
        is_proposed[..., 0] = True
        row, column, option = (is_proposed & scores.isfinite()).nonzero().T
        kinds = torch.tensor(self._searched, device=row.device)[column]
        targets = self.inverse_model.targets(goal)[kinds, option]
        after, odds = self.step(states[row], kinds, targets)
        costs = batch["cost"][row] + event_cost(odds) - _PRIOR_COST * scores[row, column, option]
        costs += penalty[kinds] * (batch["parent"][row] < 0)
        children = self._nodes(after, costs, estimate, first + row, kinds, targets)
        return children[space.differences(after, states[row]) > 0]


class GreedySearch(Search):
    """No search: the one event that the inverse model thinks likeliest."""

    def events(self, start: Tensor, goal: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor, int]:
        scores = self.inverse_model(start[None], goal[None])[0] - penalty[:, None]
        kind, option = torch.unravel_index(scores.argmax()[None], scores.shape)
        count = int(self.space.differences(start, goal) > 0)
        return kind[:count], self.inverse_model.targets(goal)[kind, option][:count], 0
