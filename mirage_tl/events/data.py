"""The events of some trajectories, as rows to train on."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.data.modules import Sampled, Sampler
from mirage_tl.data.trajectories import HELD_OUT_EVERY
from mirage_tl.events.space import NO_EVENT, EventSpace


def event_table(trajectories: TensorDict, events: Mapping[str, Tensor]) -> TensorDict:
    """A row for each event that is no accident, in time order.

    It has the `state` before, the `next_state` after, the `kind`, the `target` place of any object
    that it carried, and its `episode`.
    """
    space, known = EventSpace(events).cpu(), events["kind"] != NO_EVENT
    begin, end, kind = (events[name][known] for name in ("begin", "end", "kind"))
    state, after = (space.encode(trajectories["observation"][rows]) for rows in (begin, end))
    columns = {"state": state, "next_state": after, "kind": kind}
    columns |= {"target": space.place_of(after, kind), "episode": trajectories["episode"][end]}
    return TensorDict(columns, [len(kind)])


def is_held_out(episode: Tensor) -> Tensor:
    """[rows]: one episode in twenty or, where there are fewer, the last twentieth of the rows."""
    episodes, number = episode.unique_consecutive(return_inverse=True)
    if len(episodes) >= HELD_OUT_EVERY:
        return number % HELD_OUT_EVERY == 0
    return torch.arange(len(episode)).flip(0) < len(episode) / HELD_OUT_EVERY


@dataclass(eq=False)
class RowData(Sampled):
    """Batches of a table's rows. Those of some episodes are held out for validation.

    Args:
        rows: They include each one's `episode`, in order.
        batch_size: Rows in each batch.
        repeats: [rows]: how many times as often as others each is drawn.
    """

    rows: TensorDict
    batch_size: int = 256
    repeats: Tensor | None = None

    def sampler(self, validation: bool, device: torch.device) -> Sampler:
        chosen = is_held_out(self.rows["episode"]) == validation
        drawn = torch.repeat_interleave(chosen * (1 if self.repeats is None else self.repeats))
        drawn, columns = drawn.to(device), self.rows.exclude("episode").to(device).to_dict()

        def draw() -> TensorDict:
            rows = drawn[torch.randint(len(drawn), (self.batch_size,), device=device)]
            return TensorDict({key: each[rows] for key, each in columns.items()}, [len(rows)])

        return draw
