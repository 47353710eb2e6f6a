"""The forward ensemble over events: what an event leads to, and whether it can happen there."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from mirage_tl.events.data import RowData, event_table
from mirage_tl.events.search import DOUBTFUL
from mirage_tl.events.space import EventSpace
from mirage_tl.models.base import Model, trainable
from mirage_tl.models.networks import EnsembleMLP
from mirage_tl.parts.values import Count, Weight

_KIND_SCALE = 3.0  # so that the kind weighs as much as the many switches
_JITTER = 0.2  # tolerances of noise on the places that it learns from
_CROWDING = 1.5  # tolerances between another object and a made-up target beside it


class EventForwardModel(Model):
    """Predicts the state after an event, and the log-odds that the event can happen.

    The log-odds tell real events from made-up ones in the same states. They are a sum of terms: one
    for the carried object's own move, one for how that move lies to each other object, and one for
    each switch. So a rule that was seen with one pair of objects holds for every pair of their
    families, and in states that the data never held.

    The carried object ends at its target. Each other object stays, or moves along as in a drawer.
    Each switch advances by some number of levels.
    """

    stage = "forward"

    steps = 1500
    learning_rate = 5e-3
    hidden = (64, 64)
    members: Count = 3
    """Networks in the ensemble. Their logits are averaged."""
    weight_decay: Weight = 0.05
    """AdamW's. The events are few, and would otherwise be learned by heart."""
    significance: Weight = 4.0
    """A switch can be a condition of a kind only if, at that kind's events, its level departs from
    the usual by this many standard errors. Chance would otherwise pass for a rule."""

    is_condition: Tensor

    def build(self, events: Mapping[str, Tensor]) -> None:
        self.space = space = EventSpace(events)
        members, axes, kinds = self.members, space.axes, space.kinds
        levels = space.switches * (space.levels - 1)
        if space.objects:
            own = space.families + 2 * axes
            self.own_move = EnsembleMLP(members, own + 3 * axes, self.hidden, 1)
            self.pair = EnsembleMLP(members, own + space.families + 7 * axes, self.hidden, 2)
        if space.switches:
            outputs = space.switches * space.levels
            self.switching = EnsembleMLP(members, kinds + levels, self.hidden, outputs)
        self.conditions = nn.Parameter(torch.zeros(kinds, levels))
        self.bias = nn.Parameter(torch.zeros(kinds))
        self.register_buffer("is_condition", torch.zeros(kinds, levels, dtype=torch.bool))

    def prepare(self, trajectories: TensorDict, events: Mapping[str, Tensor]) -> None:
        table = event_table(trajectories, events)
        levels = self.space.level_features(table["state"])
        is_kind = F.one_hot(table["kind"], self.space.kinds).float()
        excess = is_kind.T @ (levels - levels.mean(0))
        error = is_kind.sum(0)[:, None].sqrt() * levels.std(0) if levels.numel() else 0
        self.is_condition = excess.abs() > self.significance * error

    def datamodule(self, trajectories: TensorDict, events: Mapping[str, Tensor]) -> RowData:
        return RowData(event_table(trajectories, events), self.batch_size, batches=self.steps)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        options: Any = {"lr": self.learning_rate, "weight_decay": self.weight_decay, "fused": True}
        return self.decaying(torch.optim.AdamW(trainable(self), **options))

    def _each(self, network: nn.Module, inputs: Tensor) -> Tensor:
        """[members, ..., outputs], from the same [..., inputs] for all."""
        rows = inputs.flatten(end_dim=-2).expand(self.members, -1, -1)
        return network(rows).unflatten(1, inputs.shape[:-1])

    def _odds(self, state: Tensor, kind: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """[members, n] log-odds of the events, and [members, n, objects] ones of moving along."""
        space = self.space
        conditions = (self.conditions * self.is_condition)[kind]
        odds = (conditions * space.level_features(state)).sum(-1) + self.bias[kind]
        if not space.objects:
            return odds.expand(self.members, -1), odds.new_zeros(self.members, len(odds), 0)
        carried, places = space.carried(kind), space.places(state)
        carries, place = carried.any(-1, keepdim=True), space.place_of(state, kind)
        families = F.one_hot(space.family, space.families).float()
        ends = [space.centred(each) * carries for each in (place, target)]
        own = torch.cat([families[kind], *ends], dim=-1)
        move = space.offset_features(target - place) * carries
        odds = odds + self._each(self.own_move, torch.cat([own, move], dim=-1))[..., 0]

        offsets = (space.offset_features(places - each[:, None]) for each in (place, target))
        pairs = [own[:, None].expand(-1, space.objects, -1), space.centred(places)]
        pairs += [families[: space.objects].expand(len(kind), -1, -1)]
        pairs += [each * carries[..., None] for each in offsets]
        term, moves_along = self._each(self.pair, torch.cat(pairs, dim=-1)).unbind(-1)
        return odds + (term * ~carried).sum(-1), moves_along

    def _advances(self, state: Tensor, kind: Tensor) -> Tensor:
        """[members, n, switches, levels]: the logits of each number of levels."""
        space = self.space
        inputs = [_KIND_SCALE * F.one_hot(kind, space.kinds), space.level_features(state)]
        logits = self._each(self.switching, torch.cat(inputs, dim=-1))
        return logits.unflatten(-1, (space.switches, space.levels))

    def forward(self, state: Tensor, kind: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The [n, state] after each event, and the [n] log-odds that it can happen.

        Args:
            state: [n, state]
            kind: [n]
            target: [n, axes] places, which a kind that carries nothing ignores.
        """
        space = self.space
        odds, moves_along = (each.mean(0) for each in self._odds(state, kind, target))
        carried, levels = space.carried(kind), space.levels_of(state)
        move = (target - space.place_of(state, kind)) * carried.any(-1, keepdim=True)
        moved = (carried | (moves_along > 0))[..., None] & (space.place_slope != 0)
        if space.switches:
            levels = (levels + self._advances(state, kind).sum(0).argmax(-1)) % space.level_counts
        return space.join(space.places(state) + moved * move[:, None], levels), odds

    def _made_up(self, batch: TensorDict) -> tuple[Tensor, Tensor, Tensor]:
        """A state, a kind and a target for each row, which may not go together.

        Most take another row's kind. Their target is that row's too, or where the object lay in a
        third row, as a goal may ask, or beside an object. The rest keep their own event, and put a
        second object in the way, or part of the way to another place: what an event rests on.
        """
        space, state, own = self.space, batch["state"], batch["kind"]
        kind, target = own.roll(1), batch["target"].roll(1, 0)
        if not space.objects:
            return state, kind, target
        is_free, places = space.place_slope != 0, space.places(state)
        noise = _CROWDING * space.tolerance * torch.randn_like(target)
        way = torch.randint(6 if space.objects > 1 else 3, (len(kind), 1), device=kind.device)
        second = (own + 1 + torch.randint_like(own, max(1, space.objects - 1))) % space.objects

        anywhere = space.place_of(state.roll(2, 0), kind)
        beside = space.place_of(state, torch.randint_like(kind, space.objects)) + noise
        beside = beside.where((space.carried(kind)[..., None] & is_free).any(1), anywhere)
        target = torch.where(way == 2, anywhere, torch.where(way == 3, beside, target))

        in_the_way = (batch["target"] + noise / 2)[:, None]
        elsewhere = places.lerp(places.roll(3, 0), torch.rand_like(places[..., :1]))
        moved = torch.where(way[..., None] == 4, elsewhere, in_the_way)
        keeps_event = way >= 4
        is_moved = (space.carried(second) & keeps_event)[..., None] & is_free
        state = space.join(moved.where(is_moved, places), space.levels_of(state))
        return state, own.where(keeps_event[:, 0], kind), batch["target"].where(keeps_event, target)

    def _jittered(self, state: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        space = self.space
        size, places = _JITTER * space.tolerance * self.training, space.places(state)
        places = places + size * torch.randn_like(places)
        return space.join(places, space.levels_of(state)), target + size * torch.randn_like(target)

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        space, state, after, kind = self.space, batch["state"], batch["next_state"], batch["kind"]
        states, kinds, targets = map(
            torch.cat, zip((state, kind, batch["target"]), self._made_up(batch), strict=True)
        )
        states, targets = self._jittered(states, targets)
        odds, moves_along = self._odds(states, kinds, targets)
        real, made_up = odds.chunk(2, dim=1)
        losses = {"loss_possible": F.softplus(-real).mean() + F.softplus(made_up).mean()}
        if space.objects:
            move = batch["target"] - space.place_of(state, kind)
            steps = space.places(after) - space.places(state)
            follows = (steps - move[:, None]).norm(dim=-1) < steps.norm(dim=-1) / 2
            logits = moves_along[:, : len(kind)]
            follows = (follows & space.misplaced(state, after)).float().expand_as(logits)
            weight = (~space.carried(kind)).float()
            losses["loss_along"] = F.binary_cross_entropy_with_logits(logits, follows, weight)
        if space.switches:
            advance = (space.levels_of(after) - space.levels_of(state)) % space.level_counts
            logits = self._advances(state, kind).movedim(-1, 1)
            losses["loss_switches"] = F.cross_entropy(logits, advance.expand(self.members, -1, -1))
        losses["loss"] = torch.stack([*losses.values()]).sum()
        return losses if self.training else losses | self.accuracy(batch)

    @torch.no_grad()
    def accuracy(self, events: TensorDict) -> dict[str, Tensor]:
        """The shares of these events whose `outcome` it predicts, and that it thinks `possible`."""
        after, odds = self(events["state"], events["kind"], events["target"])
        is_right = self.space.differences(after, events["next_state"]) == 0
        return {"outcome": is_right.float().mean(), "possible": (odds > DOUBTFUL).float().mean()}
