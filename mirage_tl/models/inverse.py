"""The inverse world model, which predicts how to get from one latent to another (eq. 6)."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.data.modules import Sampled, Sampler
from mirage_tl.data.trajectories import HELD_OUT_EVERY, WindowSampler, split
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.models.base import Model
from mirage_tl.models.networks import mlp
from mirage_tl.parts.values import Count

_DELTA_SCALE = 0.1  # a step on the unit sphere is small: this keeps the outputs near 1


def masked_mse(prediction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """The mean squared error of [batch, steps, width] values, where [batch, steps] is true."""
    error = torch.where(mask[..., None], prediction - target, 0)
    return error.square().mean(-1).sum() / mask.sum().clamp(min=1)


class InverseModel(Model):
    """One trunk, with heads for the actions, latent deltas, rewards, distances and horizon.

    It works in the latents that the graph clusters. A batch holds routes of up to H steps, each
    padded with its last point: `latents` and `positions` [batch, H + 1, width], `actions`
    [batch, H, action], `has_action` [batch, H], and `steps` [batch].
    """

    stage = "inverse"

    horizon: Count = 10
    """The most steps that one prediction spans."""
    source: Literal["paths", "trajectories"] = "paths"
    """Learn from the graph's shortest paths, or from windows of the data."""

    def build(self, specs: Specs, encoder_latent_size: int) -> None:
        self._heads = {"actions": specs.action, "deltas": encoder_latent_size}
        self._heads |= {"rewards": 1, "distances": 1}
        outputs = self.horizon * sum(self._heads.values()) + 1
        self.network = mlp(2 * encoder_latent_size, self.hidden, outputs)

    def datamodule(self, graph: Data, trajectories: TensorDict, encoder: Any) -> Sampled:
        self.initialise(trajectories=trajectories, encoder=encoder)
        sizes = self.batch_size, self.horizon
        if self.source == "paths":
            return PathData(graph, *sizes, batches=self.steps)
        return RouteData(trajectories, encoder, bool(graph.masked), *sizes, batches=self.steps)

    def forward(self, start: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Each head's [batch, H, width] prediction, and the `horizon`, k / H, as [batch]."""
        outputs = self.network(torch.cat([start, target], dim=-1) * math.sqrt(start.shape[-1]))
        per_step = outputs[:, :-1].unflatten(-1, (self.horizon, -1))
        parts = per_step.split(list(self._heads.values()), dim=-1)
        heads = dict(zip(self._heads, parts, strict=True))
        return heads | {"deltas": heads["deltas"] * _DELTA_SCALE, "horizon": outputs[:, -1]}

    @torch.no_grad()
    def imagine(self, start: Tensor, target: Tensor) -> Tensor:
        """[batch, H, latent] waypoints. From the predicted horizon on, they are the target."""
        prediction, horizon = self(start, target), self.horizon
        waypoints = start[:, None] + prediction["deltas"].cumsum(dim=1)  # ẑ_{t+j} = z_t + Σ Δẑ_l
        steps = (prediction["horizon"] * horizon).round().clamp(1, horizon)
        arrived = torch.arange(1, horizon + 1, device=start.device) >= steps[:, None]
        return torch.where(arrived[..., None], target[:, None], waypoints)

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        latents, positions, steps = batch["latents"], batch["positions"], batch["steps"]
        prediction = self(latents[:, 0], latents[:, -1])
        step = torch.arange(1, self.horizon + 1, device=steps.device)
        on_route = step <= steps[:, None]
        arrival = (step == steps[:, None]).float()[..., None]
        distances = (positions[:, 1:] - positions[:, -1:]).norm(dim=-1, keepdim=True)
        terms = {
            "actions": masked_mse(
                prediction["actions"], batch["actions"], on_route & batch["has_action"]
            ),
            "deltas": masked_mse(prediction["deltas"], latents.diff(dim=1), on_route)
            / _DELTA_SCALE**2,
            "rewards": masked_mse(prediction["rewards"], arrival, on_route),
            "distances": masked_mse(prediction["distances"], distances, on_route),
            "horizon": (prediction["horizon"] - steps / self.horizon).square().mean(),
        }
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}


@dataclass(eq=False)
class PathData(Sampled):
    """The first 1 to `horizon` hops of shortest paths.

    One pair of nodes in twenty is held out: only validation has routes between them, either way.
    """

    graph: Data
    batch_size: int = 256
    horizon: int = 10

    def sampler(self, validation: bool, device: torch.device) -> Sampler:
        graph = self.graph.clone().to(device)
        nodes, horizon = graph.num_nodes, self.horizon
        cost, next_hop = shortest_paths(graph.edge_index, graph.edge_weight, nodes)
        pairs = (cost.isfinite() & (cost > 0)).nonzero()  # (goal, start)
        first_hops = (pairs[:, 1] + next_hop[*pairs.T]) % HELD_OUT_EVERY
        if len(first_hops.unique()) < 2:
            raise InputError("the graph has too few paths: set inverse.source=trajectories")
        edge = torch.zeros(nodes, nodes, dtype=torch.int32, device=device)
        edge[*graph.edge_index] = torch.arange(graph.num_edges, device=device).int()

        def routes(count: int) -> Tensor:
            """[at most count, horizon + 1] nodes. A pair is known by the sum of its two numbers."""
            goal, node = pairs[torch.randint(len(pairs), (count,))].T
            most = torch.randint_like(node, 1, horizon + 1)
            hops = [node]
            for hop in range(horizon):
                hops.append(torch.where(hop < most, next_hop[goal, hops[-1]], hops[-1]))
            is_held_out = (node + hops[-1]) % HELD_OUT_EVERY == first_hops[0]
            return torch.stack(hops, dim=1)[is_held_out == validation]

        def draw() -> TensorDict:
            route = routes(2 * self.batch_size)
            while len(route) < self.batch_size:
                route = torch.cat([route, routes(HELD_OUT_EVERY * self.batch_size)])
            route = route[: self.batch_size]
            edges = edge[route[:, :-1], route[:, 1:]]
            batch = {
                "latents": graph.x[route],
                "positions": (graph.x if graph.pos is None else graph.pos)[route],
                "actions": graph.edge_action[edges],
                "has_action": graph.edge_count[edges] > 0,
                "steps": (route.diff(dim=1) != 0).sum(1),
            }
            return TensorDict(batch, [len(route)])

        return draw


@dataclass(eq=False)
class RouteData(Sampled):
    """Stretches of 1 to `horizon` steps of the data, in the latents of goals or of whole states."""

    trajectories: TensorDict
    encoder: Any
    as_goals: bool = True
    batch_size: int = 256
    horizon: int = 10

    def sampler(self, validation: bool, device: torch.device) -> Sampler:
        data = split(self.trajectories, validation).to(device)
        latents = self.encoder.to(device).encode_rows(data, self.as_goals)
        windows = WindowSampler(data["episode"], length=1)
        step = torch.arange(self.horizon + 1, device=device)

        def draw() -> TensorDict:
            starts = windows.starts(self.batch_size)
            steps = windows.offsets(starts, self.horizon)
            rows = starts[:, None] + step.minimum(steps[:, None])
            batch = {
                "latents": latents[rows],
                "positions": data.get("achieved_goal", latents)[rows],
                "actions": data["action"][rows[:, :-1]],
                "has_action": step[1:] <= steps[:, None],
                "steps": steps,
            }
            return TensorDict(batch, [len(rows)])

        return draw
