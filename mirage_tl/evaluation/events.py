"""What a report shows of a run over events."""

from typing import Any

import torch
from matplotlib.figure import Figure
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.events.data import event_table, is_held_out
from mirage_tl.events.space import NO_EVENT, EventSpace


@torch.no_grad()
def held_out_accuracy(
    trajectories: TensorDict, events: dict[str, Tensor], forward: Any, inverse: Any
) -> dict[str, float]:
    """The world models' scores on the events that they were not trained on."""
    table = event_table(trajectories, events)
    table = table[is_held_out(table["episode"])].to(forward.device)
    scores = forward.accuracy(table) | {"kind": inverse.losses(inverse.pairs(table))["kind"]}
    return {"events": len(table)} | {name: float(share) for name, share in scores.items()}


def kind_rows(events: dict[str, Tensor], graph: Data) -> list[list[object]]:
    """For each kind: its number, what it does, its count in the data and its usual steps."""
    space, rows = EventSpace(events), list[list[object]]()
    before, after = graph.x[graph.edge_index]
    for kind, count in enumerate(space.kind_counts.tolist()):
        if kind < space.objects:
            verb, columns = "carries", space.place_columns[kind][space.place_slope[kind] != 0]
        else:
            switched = space.switched(before, after)[graph.kind == kind].float().mean(0)
            verb, columns = "usually switches", space.switch_columns[switched > 0.5]
        steps = int(space.approach_steps[kind] + space.event_steps[kind])
        rows.append([kind, f"{verb} columns {', '.join(map(str, columns.tolist()))}", count, steps])
    accidents = int((events["kind"] == NO_EVENT).sum())
    return [*rows, ["none", "an accident, such as a fall", accidents, ""]]


def draw_plan(events: dict[str, Tensor], graph: Data) -> Figure | None:
    """The longest of a graph's imagined plans: a column for each state, a row for each value."""
    if "plan" not in graph or not graph.plan.any():
        return None
    space, is_shown = EventSpace(events), graph.plan == 1 + graph.plan.bincount()[1:].argmax()
    columns = torch.cat([space.place_columns[space.place_slope != 0], space.switch_columns])
    values = graph.observation[:, columns]
    low, high = values.aminmax(dim=0)
    kinds = graph.kind[is_shown[graph.edge_index[0]]].tolist()

    figure = Figure(figsize=(5, 4.6), layout="constrained")
    axes = figure.subplots()
    shares = (values[is_shown] - low) / (high - low).clamp(min=1e-12)
    image = axes.imshow(shares.T, aspect="auto", vmin=0, vmax=1, cmap="cividis")
    axes.set_xticks(range(len(shares)), ["start", *kinds], fontsize=8)
    axes.set_yticks(range(len(columns)), columns.tolist(), fontsize=8)
    axes.set(xlabel="the state after an event of this kind", ylabel="column of the observation")
    figure.colorbar(image, label="share of the column's range", shrink=0.7)
    return figure
