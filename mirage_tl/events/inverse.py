"""The inverse model over events: which event leads from a state towards a goal."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.data.trajectories import steps_left
from mirage_tl.events.data import RowData, event_table
from mirage_tl.events.space import EventSpace
from mirage_tl.models.base import Model
from mirage_tl.models.networks import mlp
from mirage_tl.parts.values import Count


class EventInverseModel(Model):
    """Scores each kind of event with each of its options, by hindsight.

    An option is a target for the carried object: the first is its place in the goal, and the others
    are its usual places. A kind that carries nothing has only the first.
    """

    stage = "inverse"

    steps = 600
    hidden = (64, 64)
    horizon: Count = 4
    """A goal for training lies up to this many events ahead."""

    def build(self, events: Mapping[str, Tensor]) -> None:
        self.space = space = EventSpace(events)
        self._options = 1 + space.usual_places.shape[1]
        inputs = 2 * space.features(space.examples).shape[1] + space.objects + space.switches
        self.network = mlp(inputs, self.hidden, space.kinds * self._options)

    def datamodule(self, trajectories: TensorDict, events: Mapping[str, Tensor]) -> RowData:
        return RowData(
            self.pairs(event_table(trajectories, events)), self.batch_size, batches=self.steps
        )

    def pairs(self, table: TensorDict) -> TensorDict:
        """Each event of an `event_table`, with each state up to the horizon as its `goal`."""
        left = steps_left(table["episode"])
        rows, ahead = (torch.arange(self.horizon, device=left.device) <= left[:, None]).nonzero().T
        return table[rows].exclude("next_state").set("goal", table["next_state"][rows + ahead])

    def targets(self, goal: Tensor) -> Tensor:
        """[..., kinds, options, axes], for [..., state] goals."""
        space = self.space
        usual = space.usual_places.expand(*goal.shape[:-1], -1, -1, -1)
        targets = torch.cat([space.places(goal)[..., None, :], usual], dim=-2)
        return F.pad(targets, (0, 0, 0, 0, 0, space.kinds - space.objects))

    def forward(self, state: Tensor, goal: Tensor) -> Tensor:
        """[n, kinds, options] log-probabilities, from [n, state] values of each."""
        space = self.space
        differs = [space.misplaced(state, goal), space.switched(state, goal)]
        inputs = torch.cat([space.features(state), space.features(goal), *differs], dim=-1)
        logits = self.network(inputs).unflatten(-1, (space.kinds, self._options))
        exists = (space.kind_counts > 0)[:, None].repeat(1, self._options)
        exists[space.objects :, 1:] = False
        return logits.masked_fill(~exists, -torch.inf).flatten(1).log_softmax(-1).view_as(logits)

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        kind, scores = batch["kind"], self(batch["state"], batch["goal"])
        rows = torch.arange(len(kind), device=kind.device)
        apart = (self.targets(batch["goal"])[rows, kind] - batch["target"][:, None]).norm(dim=-1)
        is_the_goals = apart[:, 0] <= self.space.tolerance
        option = torch.where(is_the_goals, 0, 1 + apart[:, 1:].argmin(-1))
        is_right = scores.logsumexp(-1).argmax(-1) == kind
        return {"loss": -scores[rows, kind, option].mean(), "kind": is_right.float().mean()}
