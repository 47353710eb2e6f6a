"""The transform that plans over events, and watches them happen."""

import warnings

import torch
from torch import Tensor
from torch_geometric.data import Data
from torchrl.data import Binary, Unbounded

from mirage_tl.events.graph import as_graph, joined
from mirage_tl.events.search import Search, event_cost
from mirage_tl.events.space import NO_EVENT
from mirage_tl.transforms.base import Inputs, Observer, Values

_KEPT = 32  # events of a plan. After them, the planner plans again.
_PATIENCE = 2.0  # times the steps that a kind usually takes
_LETTING_GO = 3  # times the steps that a state takes to settle
_FAILURE_COST = 0.5  # events, for each time that a kind has failed in the present state
_DEARER = 1.0  # an event whose cost has grown by this since it was planned is planned again


class EventPlanner(Observer):
    """Adds the `event` to bring about next, and the `subgoal` observation that it should lead to.

    `event` is a kind, or -1 where nothing is left to do. `no_plan` says that the search found no
    way to the goal, and that the events are the best that it did find. `latent`, `subgoal_latent`
    and `goal_latent` are states of the `EventSpace`.

    It plans again when the goal changes, when the state comes to rest anywhere but as expected, and
    when an event has taken twice its usual time. Only such environments are searched for, in turn.

    Args:
        search: Gives a plan from one state to another.
        graph: The events that the data holds.
        settle: An event is over when nothing has moved for this many steps.
    """

    def __init__(self, search: Search, graph: Data, settle: int = 6) -> None:
        outputs = dict.fromkeys(("latent", "subgoal_latent", "goal_latent"), search.space.size)
        outputs |= {
            "subgoal": graph.observation.shape[1],
            "event": Unbounded((1,), dtype=torch.long),
        }
        outputs |= {"no_plan": Binary(1, dtype=torch.bool)}
        super().__init__(["observation", "desired_goal"], outputs)
        self.search, self.graph, self.settle = search, graph, settle
        self._has_warned = False

    def observe(self, inputs: Inputs, last: Values) -> Values:
        space, batch = self.search.space, inputs["observation"].shape[:-1]
        observation, wanted = (_rows(inputs[key]).float() for key in self.in_keys)
        state, goal = space.encode(observation), space.encode(wanted)
        if last:
            now = {k: v.reshape(len(state), *v.shape[len(batch) :]) for k, v in last.items()}
            is_over, is_late, is_upset = self._watch(now, state, goal)
        else:
            now, is_upset = self._blank(state), state.new_ones(len(state), dtype=torch.bool)
            is_over = is_late = ~is_upset
        if rows := (is_over | is_late | is_upset).nonzero()[:, 0].tolist():
            now = {key: each.clone() for key, each in now.items()}  # `last` may be read again
        for row in rows:
            own = {key: each[row] for key, each in now.items()}
            if is_late[row] and not own["lets_go"] and self._give_up(own, state[row]):
                own["subgoal"].copy_(observation[row])
                continue
            if is_late[row] or is_upset[row] or not self._goes_on(own, state[row]):
                self._plan(own, state[row], goal[row])
            self._begin(own, state[row], observation[row])
        now |= {"latent": state, "goal_latent": goal}
        return {key: each.reshape(*batch, *each.shape[1:]) for key, each in now.items()}

    def _blank(self, state: Tensor) -> Values:
        space, rows = self.search.space, len(state)
        shapes = {"targets": (_KEPT, space.axes), "costs": (_KEPT,), "failures": (space.kinds,)}
        shapes |= {"origin": (space.size,), "subgoal_latent": (space.size,)}
        shapes |= {"subgoal": self.graph.observation.shape[1:]}
        memory = {key: state.new_zeros(rows, *shape) for key, shape in shapes.items()}
        widths = {"kinds": _KEPT, "event": 1, "still": 1, "waited": 1}
        memory |= {key: state.new_zeros(rows, n, dtype=torch.long) for key, n in widths.items()}
        return memory | {k: state.new_zeros(rows, 1).bool() for k in ("no_plan", "lets_go")}

    def _watch(self, now: Values, state: Tensor, goal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Counts a step. [n] flags: the event is over; it is late; the plan no longer holds."""
        space, event = self.search.space, now["event"][:, 0]
        now["still"] = (now["still"] + 1) * ~space.is_moving(now["latent"], state)[:, None]
        now["waited"] = now["waited"] + 1
        has_begun = space.differences(now["origin"], state) > 0
        is_over = has_begun & (now["still"][:, 0] >= self.settle)
        now["failures"] = now["failures"] * ~is_over[:, None]

        usual = space.approach_steps[event] + has_begun * (space.event_steps[event] + self.settle)
        limit = torch.where(now["lets_go"][:, 0], _LETTING_GO * self.settle, _PATIENCE * usual)
        is_late = (event != NO_EVENT) & (now["waited"][:, 0] > limit) & ~is_over
        has_slipped = is_over & (space.differences(now["subgoal_latent"], state) > 0)
        return is_over, is_late, has_slipped | (space.differences(now["goal_latent"], goal) > 0)

    def _give_up(self, own: Values, state: Tensor) -> bool:
        """Counts a failure. If the event carries an object, its target becomes where that is now.

        The policy then lets go and draws back, which frees a hand that is stuck.
        """
        own["failures"][own["event"]] += 1
        own["lets_go"].copy_(own["event"] < self.search.space.objects)
        own["origin"].copy_(state)
        own["subgoal_latent"].copy_(state)
        own["waited"].zero_()
        return bool(own["lets_go"])

    def _goes_on(self, own: Values, state: Tensor) -> bool:
        """Drops the event that has ended. Returns whether the next can be taken as planned."""
        for key in ("kinds", "targets", "costs"):
            own[key].copy_(own[key].roll(-1, 0))
        own["kinds"][-1] = NO_EVENT
        if own["kinds"][0] == NO_EVENT:
            return False
        odds = self.search.step(state[None], own["kinds"][:1], own["targets"][:1])[1]
        return bool(event_cost(odds) < own["costs"][0] + _DEARER)

    def _plan(self, own: Values, state: Tensor, goal: Tensor) -> None:
        plan = self.search(state, goal, _FAILURE_COST * own["failures"])
        own["kinds"].fill_(NO_EVENT)
        for key in ("kinds", "targets", "costs"):
            own[key][: len(plan.kinds)] = getattr(plan, key)[:_KEPT]
        own["no_plan"].fill_(not plan.is_complete)
        if not plan.is_complete and plan.imagined and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"no plan reaches the goal among {plan.imagined:,} imagined states: following the "
                "best that was found",
                stacklevel=2,
            )

    def _begin(self, own: Values, state: Tensor, observation: Tensor) -> None:
        """Starts the plan's first event."""
        kind, expected = own["kinds"][:1], state
        if kind != NO_EVENT:
            expected = self.search.step(state[None], kind, own["targets"][:1])[0][0]
        subgoal = self.search.space.decode(expected, observation)
        values = {"event": kind, "origin": state, "subgoal_latent": expected, "subgoal": subgoal}
        for key, value in values.items():
            own[key].copy_(value)
        own["waited"].zero_()
        own["lets_go"].zero_()

    def route_graph(self, inputs: Inputs) -> tuple[Data, Tensor]:
        """A graph of the plan for each row, and [n, 2]: the nodes of its state and of its goal.

        Where there is no plan, the goal is a node that no edge reaches.
        """
        space, graphs, ends, first = self.search.space, [], [], 0
        rows = (_rows(inputs[key]) for key in self.in_keys)
        for observation, wanted in zip(*rows, strict=True):
            plan = self.search(space.encode(observation), goal := space.encode(wanted))
            graphs.append(as_graph(plan, space, observation, self.graph))
            size = len(plan.states)
            if not plan.is_complete:
                alone = plan._replace(kinds=plan.kinds[:0], costs=plan.costs[:0], states=goal[None])
                graphs.append(as_graph(alone, space, wanted, self.graph))
                size += 1
            ends.append([first, first + size - 1])
            first += size
        return joined(graphs), torch.tensor(ends)


def _rows(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])
