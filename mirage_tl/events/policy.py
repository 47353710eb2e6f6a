"""A policy that brings about one event: a flow over chunks of actions, cloned from the data."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs import Transform

from mirage_tl.blocks import in_blocks
from mirage_tl.data.trajectories import steps_left
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.events.data import RowData
from mirage_tl.events.discovery import approach_steps
from mirage_tl.events.space import NO_EVENT, EventSpace
from mirage_tl.models.networks import has_bfloat16, mlp, with_head
from mirage_tl.models.policy import Policy
from mirage_tl.parts.values import AUTO, Auto, Count, Weight, Whole
from mirage_tl.transforms.base import Inputs, Observer, Values

_KIND_SCALE, _LIMIT = 3.0, 5.0
_NOISES = 61  # in the fixed table that acting takes turns through
_LATE_SHARE, _LATE_REPEATS = 0.6, 3  # this last share of the usual approach is drawn more often
_LONGEST = 1.5  # times the usual approach. Earlier steps were spent on something else.
_ROWS_AT_ONCE = 2**15


class Flow(nn.Module):
    """A velocity field that carries Gaussian noise to a chunk of actions, given an event."""

    action_scale: Tensor
    noises: Tensor

    def __init__(self, space: EventSpace, chunk: int, action: int, hidden: Any) -> None:
        super().__init__()
        self.space, self.shape = space, (chunk, action)
        inputs = len(space.passing) + space.families + 9 * space.axes + 2 + chunk * action + 1
        if isinstance(hidden, nn.Module):
            self.network = with_head(hidden, (inputs,), chunk * action)
        else:
            self.network = mlp(inputs, hidden, chunk * action)
        self.register_buffer("action_scale", torch.ones(action))
        self.register_buffer("noises", torch.randn(_NOISES, chunk * action))

    def condition(self, observation: Tensor, kind: Tensor, subgoal: Tensor) -> Tensor:
        """[..., features]: the passing columns, and the offsets among hand, object and target.

        It sees no other object and no switch, so what it learns holds in every state.
        """
        space = self.space
        passing = (observation[..., space.passing] - space.passing_mean) * space.passing_scale
        place, target = (
            space.place_of(space.encode(each), kind) for each in (observation, subgoal)
        )
        hand, carries = space.hand(observation), space.carried(kind).any(-1, keepdim=True)
        offsets = [
            space.offset_features(d) * carries
            for d in (place - hand, target - hand, target - place)
        ]
        angle = (space.misalignment(observation) * space.carried(kind)).sum(-1, keepdim=True)
        offsets += [2 * angle.sin(), angle.cos()]
        family = _KIND_SCALE * F.one_hot(space.family[kind], space.families)
        return torch.cat([passing.clamp(-_LIMIT, _LIMIT), family, *offsets], dim=-1).float()

    def forward(self, condition: Tensor, chunk: Tensor, time: Tensor) -> Tensor:
        return self.network(torch.cat([condition, chunk, 2 * time - 1], dim=-1)).float()

    def sample(self, condition: Tensor, noise: Tensor, steps: int) -> Tensor:
        """[n, chunk, action], by Euler steps from [n, chunk x action] noise."""
        for step in range(steps):
            noise = (
                noise
                + self(condition, noise, noise.new_full((len(noise), 1), step / steps)) / steps
            )
        return noise.unflatten(-1, self.shape) * self.action_scale


class ActionChunks(Observer):
    """Adds `next_action`, from a chunk that it samples every `run` steps and for each new event.

    The noise comes from a fixed table, so the same observations always give the same actions.
    With no event to bring about, the action is 0: the middle of its range.
    """

    def __init__(self, flow: Flow, run: int, flow_steps: int, temperature: float) -> None:
        super().__init__(["observation", "event", "subgoal"], {"next_action": flow.shape[1]})
        self.flow, self.run, self.flow_steps, self.temperature = flow, run, flow_steps, temperature

    def observe(self, inputs: Inputs, last: Values) -> Values:
        observation, event, subgoal = (inputs[key] for key in self.in_keys)
        if last:
            chunk, age, drawn = last["chunk"].roll(-1, -2), last["age"] + 1, last["drawn"]
            due = (age >= self.run) | (event != last["event"])
        else:
            chunk = subgoal.new_zeros(*event.shape[:-1], *self.flow.shape)
            age, drawn, due = (
                torch.zeros_like(event),
                torch.zeros_like(event),
                torch.ones_like(event).bool(),
            )
        if (rows := due[..., 0]).any():
            condition = self.flow.condition(observation[rows], event[rows][:, 0], subgoal[rows])
            noise = self.temperature * self.flow.noises[drawn[rows][:, 0] % _NOISES]
            chunk[rows] = self.flow.sample(condition, noise, self.flow_steps)
        action = chunk[..., 0, :].clamp(-1, 1) * (event != NO_EVENT)
        memory = {"chunk": chunk, "age": age * ~due, "drawn": drawn + due, "event": event.clone()}
        return {"next_action": action, **memory}


class EventPolicy(Policy):
    """Flow matching on the steps that lead up to each event of the data, and a few after it.

    Regression would average the ways to do it, and stall where the data both waits and moves on.
    """

    steps = 20_000
    batch_size = 512
    hidden = (256, 256, 256, 256)
    network: nn.Module | None = None
    """In place of the `hidden` layers: from the condition, a chunk and the time to features."""
    chunk: Count = 8
    """Actions that are sampled together."""
    run: Count = 4
    """How many of them are taken before it samples again."""
    flow_steps: Count = 6
    """Euler steps from noise to a chunk."""
    temperature: Weight = 0.5
    """The deviation of that noise. Less than 1 leaves out most of the data's own."""
    follow_through: Whole = 12
    """The steps after an event that still belong to it, such as those of letting go."""
    mixed_precision: Auto[bool] = AUTO
    """Train in bfloat16. `auto` does so on a CPU that has the instructions."""

    def defaults(self) -> dict[str, Any]:
        return {"mixed_precision": has_bfloat16()}

    def check(self) -> None:
        if self.run > self.chunk:
            raise InputError("policy.run is more than policy.chunk")

    def build(self, specs: Specs, events: Mapping[str, Tensor]) -> None:
        self.flow = Flow(EventSpace(events), self.chunk, specs.action, self.network or self.hidden)

    def prepare(self, trajectories: TensorDict) -> None:
        self.flow.action_scale = trajectories["action"].std(0).clamp(min=1e-3)

    def datamodule(self, trajectories: TensorDict, events: Mapping[str, Tensor]) -> RowData:
        episode, observations = trajectories["episode"], trajectories["observation"]
        rows, event, repeats = self._labelled(episode, events)
        kind, end = events["kind"][event], events["end"][event]

        def condition(block: Tensor) -> Tensor:
            values = observations[rows[block]], kind[block], observations[end[block]]
            return self.flow.condition(*(each.to(self.device) for each in values)).cpu()

        chunks = trajectories["action"][rows[:, None] + torch.arange(self.chunk)]
        table = {
            "chunk": chunks.div_(self.flow.action_scale.cpu()).flatten(1),
            "episode": episode[rows],
        }
        table["condition"] = in_blocks(condition, torch.arange(len(rows)), _ROWS_AT_ONCE)
        return RowData(TensorDict(table, [len(rows)]), self.batch_size, repeats, batches=self.steps)

    def _labelled(self, episode: Tensor, events: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """The rows to clone, the event that each serves, and how often each is drawn."""
        begin, end, kind = events["begin"], events["end"], events["kind"]
        approach, usual = approach_steps(episode, begin, end), events["approach_steps"][kind]
        first = begin - torch.minimum(approach, (_LONGEST * usual).long())
        last = end + torch.minimum(
            steps_left(episode)[end] - self.chunk, torch.tensor(self.follow_through)
        )
        lengths = (last - first).clamp(min=0) * (kind != NO_EVENT)
        if not lengths.any():
            raise InputError(
                f"no event of the data has policy.chunk={self.chunk} steps to learn from"
            )
        event = torch.repeat_interleave(lengths)
        rows = first[event] + torch.arange(len(event)) - (lengths.cumsum(0) - lengths)[event]
        # Early steps wander, or finish the last event. Late ones go straight to this one.
        is_late = begin[event] - rows <= _LATE_SHARE * usual[event]
        return rows, event, torch.where(is_late & (rows < end[event]), _LATE_REPEATS, 1)

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        # At x = (1 - t) ε + t a, the velocity is a - ε.
        chunk = batch["chunk"]
        noise, time = torch.randn_like(chunk), torch.rand_like(chunk[:, :1])
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision):
            velocity = self.flow(batch["condition"], noise.lerp(chunk, time), time)
        return {"loss": F.mse_loss(velocity, chunk - noise)}

    def transforms(self) -> list[Transform]:
        return [ActionChunks(self.flow, self.run, self.flow_steps, self.temperature)]

    def actor(self) -> TensorDictModule:
        return TensorDictModule(nn.Identity(), ["next_action"], ["action"])
