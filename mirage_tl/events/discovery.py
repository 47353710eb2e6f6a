"""Cutting data into events, and sorting those into kinds."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import connected_components
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.blocks import in_blocks
from mirage_tl.data.trajectories import steps_done, steps_left
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.events.columns import find_objects, find_switches, moves
from mirage_tl.events.space import NO_EVENT, TOLERANCE_SHARE, EventSpace
from mirage_tl.parts.base import Stage
from mirage_tl.parts.values import Count

_JUDGED_ROWS = 300_000  # that the columns are judged by
_ROWS_AT_ONCE = 2**15
_MIN_EVENTS = 40
_PASSING = 0.3  # the least share of the steps between events at which a passing column moves
_IN_HAND = 2.5  # times the median distance from the hand to an object that has just come to rest
_NEIGHBOURS, _SORTED_AT_ONCE = 10, 256
_COMPARED = 20_000  # events at most, among which each one's neighbours are found
_MIXED = 0.5  # of the neighbours that a kind would have in another, if they had one cause
_RARE = 0.1  # of the events that a typical kind has
_EXAMPLES = 64


class EventDiscovery(Stage):
    """Finds what lasts in an observation, the events that change it, and their kinds.

    The result is an `EventSpace`'s tensors, and for each event the rows `begin` and `end` of the
    trajectories, between which it happens, and its `kind`. An accident has the kind -1.
    """

    pause: Count = 4
    """An event goes on over a pause of fewer steps than this."""
    places: Count = 16
    """For each object, the number of usual places that a plan may put it in on its way."""

    def check(self, specs: Specs) -> None:
        if len(specs.observation) != 1 or specs.has_position:
            raise InputError("events are found in flat observations, with no separate position")
        if not specs.has_actions:
            raise InputError("the data has no actions, so no policy can learn its events")

    def build(self, trajectories: TensorDict) -> dict[str, Tensor]:
        observations, episode = trajectories["observation"].float(), trajectories["episode"]
        judged, stepped = observations[:_JUDGED_ROWS], episode.diff() == 0
        moving = moves(judged, stepped[: len(judged) - 1])
        found = find_switches(judged, moving)
        found |= find_objects(judged, moving, found["level_columns"])
        if not (space := EventSpace(found)).size:
            raise _no_events("no column rests on a few levels, or rests until the robot carries it")

        states = in_blocks(space.encode, observations, _ROWS_AT_ONCE)
        is_moving = space.is_moving(states[:-1], states[1:]) & stepped
        begin, end = _stretches(is_moving, episode, self.pause)
        found["tolerance"] = _tolerance(space, states[begin], states[end])
        space = EventSpace(found)
        changed = space.differences(states[begin], states[end]) > 0
        begin, end = begin[changed], end[changed]
        if len(begin) < _MIN_EVENTS:
            raise _no_events(f"it has {len(begin)} lasting changes, and {_MIN_EVENTS} are needed")

        between = (~is_moving & stepped)[: len(moving)]
        passing = (moving[between].sum(0) > _PASSING * between.sum()).nonzero()[:, 0]
        if not len(passing):
            raise _no_events("no column moves between its changes, as a robot's would")
        found |= {"passing": passing, "passing_mean": judged[:, passing].mean(0)}
        found["passing_scale"] = 1 / judged[:, passing].std(0)

        before, after = states[begin], states[end]
        kind = _carried_object(space, before, after, space.hand(observations[end]))
        switched = space.switched(before, after)
        only_switches = (kind == NO_EVENT) & switched.any(-1)
        causes = (observations[end[only_switches]] - judged.mean(0)) / judged.std(0)
        causes[:, space.level_columns] = 0
        sorts = _sorted_by_cause(switched[only_switches], causes.nan_to_num(0, 0, 0))
        kind[only_switches] = torch.where(sorts == NO_EVENT, NO_EVENT, space.objects + sorts)
        if (kind != NO_EVENT).sum() < _MIN_EVENTS:
            raise _no_events("its changes fall into no kinds that recur")
        steps = torch.stack([approach_steps(episode, begin, end), end - begin]).float()
        found |= self._statistics(space, kind, steps, after)
        found["most_switched"] = switched.sum(-1).float().quantile(0.95).clamp(min=1)
        return found | {"begin": begin, "end": end, "kind": kind}

    def _statistics(
        self, space: EventSpace, kind: Tensor, steps: Tensor, after: Tensor
    ) -> dict[str, Tensor]:
        kinds = torch.arange(max(space.objects, int(kind.max()) + 1))
        family = kinds.clone()
        usual = torch.zeros(space.objects, self.places, space.axes)
        for number, axes in enumerate(moves_along := space.place_slope != 0):
            family[number] = (moves_along == axes).all(-1).byte().argmax()
            ends = after[kind == number] if (kind == number).any() else after
            usual[number] = _modes(space.places(ends)[:, number], space.tolerance, self.places)
        medians = steps[:, None].where(kind == kinds[:, None], torch.nan).nanmedian(-1).values
        return {
            "family": family.unique(return_inverse=True)[1],
            "kind_counts": (kind == kinds[:, None]).sum(1),
            "approach_steps": medians[0].nan_to_num(),
            "event_steps": medians[1].nan_to_num(),
            "usual_places": usual,
            "examples": after[torch.randint(len(after), (_EXAMPLES,))],
        }


def approach_steps(episode: Tensor, begin: Tensor, end: Tensor) -> Tensor:
    """[events]: the steps until each begins, from the last one's end, or the episode's start."""
    return torch.minimum(begin - F.pad(end[:-1], (1, 0)), steps_done(episode)[begin])


def _no_events(reason: str) -> InputError:
    return InputError(f"the data has no events: {reason}. For a maze, use offline-graph")


def _stretches(is_moving: Tensor, episode: Tensor, pause: int) -> tuple[Tensor, Tensor]:
    """The first and last rows of each stretch of motion that has rest before it and after it."""
    rows = is_moving.nonzero()[:, 0]
    is_first = rows.diff(prepend=rows[:1] - pause - 1) > pause
    is_first |= episode[rows].diff(prepend=episode[rows[:1]]) != 0
    begin, end = rows[is_first], rows[is_first.roll(-1)] + 1
    is_whole = (steps_done(episode)[begin] > 0) & (steps_left(episode)[end] > 0)
    return begin[is_whole], end[is_whole]


def _tolerance(space: EventSpace, before: Tensor, after: Tensor) -> Tensor:
    """A share of the median move, among those that are longer than one step of the hand."""
    lengths = (space.places(after) - space.places(before)).norm(dim=-1)
    return TOLERANCE_SHARE * lengths[lengths > 1].median().nan_to_num(1.0)


def _carried_object(space: EventSpace, before: Tensor, after: Tensor, hand: Tensor) -> Tensor:
    """[events]: the object that each moved and left by the hand. Others were pushed, or fell."""
    apart = (space.places(after) - hand[:, None]).norm(dim=-1)
    apart = apart.masked_fill(~space.misplaced(before, after), torch.nan)
    usual = apart.nanmedian(0).values.clamp(min=space.tolerance)
    apart = apart.where(apart < _IN_HAND * usual, torch.inf)
    distance, nearest = F.pad(apart, (0, 1), value=torch.inf).min(-1)
    return nearest.where(distance.isfinite(), NO_EVENT)


def _sorted_by_cause(switched: Tensor, causes: Tensor) -> Tensor:
    """[events] kinds, from the switches that each changed and the rest of its observation.

    Events that change the same switches are of one kind. What a button changes may depend on the
    state, so kinds are then joined for as long as their events' causes are mixed together.
    """
    if len(switched) <= _NEIGHBOURS:
        return torch.full((len(switched),), NO_EVENT)
    kind = switched.unique(dim=0, return_inverse=True)[1]
    stride = 1 + len(causes) // _COMPARED
    compared = causes[::stride].contiguous()
    neighbours = (
        stride
        * in_blocks(
            lambda block: torch.cdist(block, compared).topk(_NEIGHBOURS + 1, largest=False).indices,
            causes,
            _SORTED_AT_ONCE,
        )[:, 1:]
    )
    while not torch.equal(kind, joined := _joined(kind, neighbours)):
        kind = joined
    counts = kind.bincount()
    is_common = counts >= (_RARE * counts[kind].median()).clamp(min=2)
    return torch.where(is_common, is_common.cumsum(0) - 1, NO_EVENT)[kind]


def _joined(kind: Tensor, neighbours: Tensor) -> Tensor:
    """[events] kinds, each joined with the other that most of its events' neighbours have.

    That is done only if those are nearly as common among the neighbours as in an even mixture.
    """
    sizes, own = kind.bincount().numpy(), kind[:, None].expand_as(neighbours)
    pairs = own.flatten().numpy(), kind[neighbours].flatten().numpy()
    votes = csr_array((np.ones(own.numel()), pairs), shape=(len(sizes), len(sizes)))
    others = votes - diags_array(itself := votes.diagonal())
    other, most = others.argmax(1), others.max(1).toarray()
    (mixed,) = (most * (sizes - 1) >= _MIXED * itself * sizes[other]).nonzero()
    mixed = mixed[most[mixed] > 0]
    links = csr_array((np.ones(len(mixed)), (mixed, other[mixed])), shape=votes.shape)
    return torch.from_numpy(connected_components(links)[1]).long()[kind]


def _modes(places: Tensor, radius: Tensor, count: int) -> Tensor:
    """[count, axes]: the place with the most neighbours, then that among the rest, and so on."""
    places = places[:: 1 + len(places) // 2000]
    apart, left, chosen = torch.cdist(places, places), torch.ones(len(places)), []
    for _ in range(count):
        chosen.append(best := (left * ((apart < radius).float() @ left)).argmax())
        left = left * (apart[best] > 2 * radius)
    return places[torch.stack(chosen)]
