"""What a report says beyond the score: why episodes fail, and how far the world model sees."""

import torch
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.data.trajectories import split, steps_left
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.models.encoder import BaseEncoder
from mirage_tl.models.forward import ForwardModel, WindowData

_STILL_STEPS, _STILL_METRES = 100, 1.0
_HORIZON, _WINDOWS = 10, 512


def failures(episodes: TensorDict, graph: Data | None, scale: float) -> dict[str, Tensor]:
    """[episodes] flags for each cause. An episode has the first that applies, if any.

    Where goals follow one another, time always ends the last one, which is no failure.
    """
    positions, goal = episodes["positions"], episodes["targets"][:, -1]
    end, unpaid = positions[:, -1], episodes["goals"] == 0
    no_route = torch.zeros_like(unpaid)
    if graph is not None:
        targets, row = nearest(goal, graph.pos).unique(return_inverse=True)
        cost = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes, targets)[0]
        no_route = cost[row, nearest(end, graph.pos)].isinf()
    wandered = (positions[:, -_STILL_STEPS:] - end[:, None]).norm(dim=-1).amax(1)
    causes = {
        "fell": episodes["fallen"],
        "no route": no_route,
        "stuck": wandered < _STILL_METRES * scale,
        "out of time": unpaid,
    }
    unexplained = unpaid if "ended_at_goal" in episodes else torch.ones_like(unpaid)
    for name, flags in causes.items():
        causes[name], unexplained = flags & unexplained, unexplained & ~flags
    return causes


@torch.no_grad()
def forward_errors(
    model: ForwardModel, encoder: BaseEncoder, trajectories: TensorDict
) -> tuple[Tensor, Tensor]:
    """[steps ahead] each: the latent error on held-out data, and that of predicting no change."""
    horizon = min(_HORIZON, int(steps_left(split(trajectories, validation=True)["episode"]).max()))
    batch = WindowData(trajectories, encoder, _WINDOWS, horizon).sampler(True, model.device)()
    start, truth = batch["latents"].split((1, horizon), dim=1)
    means = model.unroll(start[:, 0], batch["actions"])[0]
    return (means.mean(0) - truth).norm(dim=-1).mean(0), (start - truth).norm(dim=-1).mean(0)
