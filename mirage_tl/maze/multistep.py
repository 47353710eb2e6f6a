"""The multi-step models that bridge gaps. They work in strides of about 0.6 m, in goal space.

The paper's models take one step in latent space, where posture drowns out displacement, and a gap
is a hundred steps wide. These ask only what bridging needs to know: which way a route would bend,
and whether motion goes on from a place. At a wall it stops or turns. At a gap in the data it goes
straight on, for as long as it was recorded.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from tensordict import TensorDict
from torch import Tensor, nn
from torch_geometric.data import Data

from mirage_tl.data.datasets import unbroken
from mirage_tl.data.modules import Sampled, Sampler
from mirage_tl.data.trajectories import split, steps_done, steps_left
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.graph.metric import all_distances
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.models.base import Model
from mirage_tl.models.networks import EnsembleMLP, mlp
from mirage_tl.parts.values import AUTO, Auto, Count, Positive

_FEATURES = 8  # of a place
_FEATURE_SCALE = 3.0  # a place is seldom in a batch, so its features must move faster than weights
_MAX_SIDE = 256  # of the lattice of places
_MAX_STEPS = 64  # in a stride
_SLOW = 0.25  # strides: slower motion has no heading to speak of
_BLOCK = 64  # rows that a member learns from, or not, together
_MIN_PERSISTENCE = 0.2
_UNFOLLOWED = 0.3  # the share of samples whose first stride is turned at random
_BENDS = 2  # sine waves that make up a route's sideways course
_NEARBY = 2.0  # strides
_LONG = 4.0  # strides: a longer route swerves no further
_MAX_SWERVE = 0.5  # strides: less than a body keeps between itself and a wall
_ROUTES = 8192
_MAX_HOPS = 16
_STRAIGHT = 0.3  # a route that swerves by more of its span goes round a corner


def sideways(direction: Tensor) -> Tensor:
    """[..., 2] vectors, turned a quarter anticlockwise."""
    return torch.stack([-direction[..., 1], direction[..., 0]], dim=-1)


def stride_steps(position: Tensor, episode: Tensor, length: float) -> int:
    """The fewest steps in which the data moves `length`, as a root mean square."""
    left = steps_left(episode)
    rows = torch.arange(0, len(left), 1 + len(left) // 2**16, device=left.device)
    for steps in range(1, _MAX_STEPS):
        rows = rows[left[rows] >= steps]
        if not (position[rows + steps] - position[rows]).square().sum(-1).mean() < length**2:
            break  # also where no episode is this long, and the mean is NaN
    return steps


def surroundings(nodes: Tensor, stride: float) -> Tensor:
    """[nodes, 2]: strides from each node to the middle of those near it, so away from walls."""
    nodes = (nodes - nodes.mean(0)).float()
    near = (all_distances(nodes, nodes) <= _NEARBY * stride).float()
    return (near @ nodes / near.sum(1, keepdim=True) - nodes) / stride


class MultiStepModel(Model):
    """The inverse model, which proposes a course between two nodes, and the forward ensemble,
    which predicts the stride that follows another at a place. Strides are in units of `length`."""

    stage = "strides"

    steps: Auto[Count] = AUTO
    """Optimiser steps. `auto` is 23 for each cell of area, and at least 600."""
    batch_size = 1024
    learning_rate = 1e-2
    hidden = (32, 32)
    members: Annotated[Count, Field(ge=2)] = 5
    """Networks in the forward ensemble. Each learns from its own half of the data."""
    length: Auto[Positive] = AUTO
    """A typical stride. A bridge has a new node at each. `auto` is 0.6 m."""

    corner: Tensor
    extent: Tensor
    visited: Tensor
    persistence: Tensor

    def defaults(self, specs: Specs) -> dict[str, Any]:
        return {"steps": max(600, round(23 * specs.cells)), "length": 0.6 * specs.scale}

    def check(self, specs: Specs) -> None:
        if not specs.has_position or specs.goal != (2,):
            raise InputError("bridges are laid in a plane: set imagination.inverse=false")

    def build(self) -> None:
        self.ensemble = EnsembleMLP(self.members, _FEATURES + 2, self.hidden, 2)
        self.inverse = mlp(4, self.hidden, _BENDS)
        self.register_buffer("persistence", torch.ones(()))
        self.register_buffer("corner", torch.zeros(2))
        self.register_buffer("extent", torch.ones(2))
        self.places = nn.Parameter(torch.empty(0))
        self.register_buffer("visited", torch.empty(0, dtype=torch.bool))

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """The lattice's size and precision follow the data that it was laid over."""
        for name in {"places", "visited", "corner", "extent"} & state_dict.keys():
            own = getattr(self, name)
            own.data = torch.empty_like(state_dict[name], device=own.device)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def datamodule(self, trajectories: TensorDict, graph: Data) -> StrideData:
        self.initialise(trajectories=trajectories, graph=graph)
        sizes = self.length, self.members, self.batch_size
        return StrideData(trajectories, graph, *sizes, batches=self.steps)

    def prepare(self, trajectories: TensorDict, graph: Data) -> None:
        """Lays a lattice over the data, with learned features at each point for each member."""
        position, length = trajectories["achieved_goal"].to(self.device), self.length
        self.corner = position.amin(0) - length
        self.extent = position.amax(0) + length - self.corner
        width, height = (self.extent / length).ceil().clamp(max=_MAX_SIDE).long().tolist()
        features = torch.randn(self.members, _FEATURES, height + 1, width + 1)
        self.places = nn.Parameter(0.1 * features.to(self.device))
        self.visited = position.new_zeros(2 * width, 2 * height, dtype=torch.bool)
        self.visited[self._cell(position)] = True
        batch = self.datamodule(trajectories, graph).strides(False, self.device, count=2**16)()
        before, after = batch["before"], batch["after"]
        slope = (before * after).sum() / before.square().sum().clamp(min=1e-9)
        self.persistence.copy_(slope.clamp(min=_MIN_PERSISTENCE))

    def _cell(self, position: Tensor) -> tuple[Tensor, ...]:
        sides = position.new_tensor(self.visited.shape)
        cell = ((position - self.corner) / self.extent * sides).clamp(min=0).minimum(sides - 1)
        return cell.long().unbind(-1)

    def forward(self, position: Tensor, stride: Tensor) -> Tensor:
        """[members, n, 2]: the next stride of a robot that came to [n, 2] places by these."""
        members = self.members
        point = (2 * (position - self.corner) / self.extent - 1).float().expand(members, 1, -1, -1)
        features = F.grid_sample(self.places, point, padding_mode="border", align_corners=True)
        inputs = [_FEATURE_SCALE * features[:, :, 0].mT, stride.expand(members, -1, -1)]
        return self.ensemble(torch.cat(inputs, dim=-1))

    @torch.no_grad()
    def uncertainty(self, courses: Tensor) -> Tensor:
        """[n]: the worst miss plus disagreement along [n, points, 2] courses, walked either way.

        Each member takes a stride from the start, and from wherever the course leaves the ground
        that the data covers. The miss is the share of the usual progress that is not made, so 1
        for no progress and more for a rebound. Disagreement is half the members' deviation.
        """
        courses = torch.cat([courses, courses.flip(1)])
        heading = F.normalize(torch.gradient(courses, dim=1)[0], dim=-1).float()
        # Not at the very edge: there the steps that left the data are missing, as if at a wall.
        here, inside, ahead = (
            self.visited[self._cell(courses + strides * self.length * heading)]
            for strides in (0, 0.5, 1.25)
        )
        checked = here & inside & ~ahead
        checked[:, 0] = True
        progress = (self(courses[checked], heading[checked]) * heading[checked]).sum(-1)
        miss = (1 - progress / self.persistence).relu()
        uncertainty = torch.zeros_like(heading[..., 0]).masked_scatter(
            checked, miss.mean(0) + miss.std(0) / 2
        )
        return uncertainty.amax(1).view(2, -1).amax(0)

    def _swerve(self, ends: Tensor, surroundings: Tensor, shares: Tensor) -> Tensor:
        """[n, points]: how far left of the straight line a course lies at these shares of it.

        Only the [n, 2, 2] ends' surroundings count, in the line's own frame, so that what is
        learned between nearby nodes holds across a gap of any width and direction.
        """
        line = (ends[:, 1:] - ends[:, :1]).float()
        heading = F.normalize(line, dim=-1)
        along, left = ((surroundings * axis).sum(-1) for axis in (heading, sideways(heading)))
        seen, mirrored = (self.inverse(torch.cat([along, side], -1)) for side in (left, -left))
        waves = (math.pi * shares[..., None] * torch.arange(1, _BENDS + 1).to(shares)).sin()
        span = line.norm(dim=-1) / (_LONG * self.length)
        return span.clamp(max=1) * (waves * (seen - mirrored)[:, None]).sum(-1)

    @torch.no_grad()
    def propose(self, nodes: Tensor, pairs: Tensor, points: int) -> Tensor:
        """[n, points, 2]: a course from end to end for [2, n] pairs of [nodes, 2] positions."""
        ends, shares = nodes[pairs.T], torch.linspace(0, 1, points, device=nodes.device)
        span = ends[:, 1:] - ends[:, :1]
        swerve = self._swerve(ends, surroundings(nodes, self.length)[pairs.T], shares)
        # No observed route sets out from the data's edge into nothing, so this is a wild guess.
        swerve = self.length * _MAX_SWERVE * (swerve / _MAX_SWERVE).tanh()
        left = sideways(F.normalize(span, dim=-1))
        return ends[:, :1] + shares[:, None] * span + swerve[..., None] * left

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        errors = (self(batch["position"], batch["before"]) - batch["after"]).square().sum(-1)
        swerve = self._swerve(batch["ends"], batch["surroundings"], batch["share"])
        terms = {
            "forward": 2 * (errors * batch["members"].T).mean(),
            "inverse": (swerve - batch["swerve"]).square().mean(),
        }
        return {"loss": terms["forward"] + terms["inverse"], **terms}


@dataclass(eq=False)
class StrideData(Sampled):
    """Batches of pairs of strides from the trajectories, and of stretches of the graph's routes."""

    trajectories: TensorDict
    graph: Data
    length: float
    members: int
    batch_size: int

    def sampler(self, validation: bool, device: torch.device) -> Sampler:
        count = self.batch_size
        strides, routes = self.strides(validation, device, count), self._routes(device)
        return lambda: strides().update(routes[torch.randint(len(routes), (count,))])

    def strides(self, validation: bool, device: torch.device, count: int) -> Sampler:
        """The strides `before` and `after` a `position`, forwards or backwards in time.

        A stride that an episode's end cuts short is scaled up. To leave it out would keep, at the
        edge of a gap, only the robots that turned back: the gap would look like a wall.

        Some first strides are turned at random, so that a heading that no robot took at a place
        leads nowhere. Otherwise data that never touches a wall would show momentum through it.
        """
        length, whole = self.length, self.trajectories.select("achieved_goal")
        whole["episode"] = unbroken(self.trajectories)
        steps = stride_steps(whole["achieved_goal"], whole["episode"], length)
        data = split(whole, validation).to(device)
        position, episode = data["achieved_goal"], data["episode"]
        done, left = (each(episode).clamp(max=steps) for each in (steps_done, steps_left))
        rows = ((done > 0) & (left > 0)).nonzero()[:, 0]
        if not len(rows):
            raise InputError("no episode of the data is 2 steps long")
        reach = torch.stack([-done[rows], left[rows]], dim=1)
        strides = (position[rows[:, None] + reach] - position[rows, None]).float() * steps / length
        strides /= reach[..., None]
        speed = strides.norm(dim=-1)
        moving = (speed >= speed.max().clamp(max=_SLOW)).nonzero()  # (row, 1 if backwards)
        halves = torch.rand(len(position) // _BLOCK + 1, self.members).to(position) < 0.5

        def draw() -> TensorDict:
            row, backwards = moving[torch.randint(len(moving), (count,))].T
            sign = 1 - 2 * backwards[:, None]
            before = sign * strides[row, backwards]
            aside = speed[row, backwards, None] * F.normalize(torch.randn_like(before), dim=-1)
            batch = {
                "position": position[rows[row]],
                "before": torch.where(torch.rand_like(before[:, :1]) < _UNFOLLOWED, aside, before),
                "after": sign * strides[row, 1 - backwards],
                "members": halves[rows[row] // _BLOCK],
            }
            return TensorDict(batch, [count])

        return draw

    def _routes(self, device: torch.device) -> TensorDict:
        """Nearly straight stretches of the graph's shortest paths, each with one node on it."""
        graph = self.graph.clone().to(device)
        _, next_hop = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)
        goal, node = torch.randint(graph.num_nodes, (2, _ROUTES), device=device)
        most, hops = torch.randint_like(node, 2, _MAX_HOPS + 1), [node]
        for hop in range(_MAX_HOPS):
            hops.append(torch.where(hop < most, next_hop[goal, hops[-1]], hops[-1]))
        route = torch.stack(hops, dim=1)
        offsets = (graph.pos[route] - graph.pos[route[:, :1]]).float()
        span = offsets[:, -1:].norm(dim=-1)
        heading = F.normalize(offsets[:, -1:], dim=-1)
        share = (offsets * heading).sum(-1) / span.clamp(min=1e-6 * self.length)
        swerve = (offsets * sideways(heading)).sum(-1)
        between = (route != route[:, :1]) & (route != route[:, -1:])
        chosen = (torch.rand_like(share) * between).argmax(1, keepdim=True)
        values = {
            "ends": graph.pos[route[:, [0, -1]]],
            "surroundings": surroundings(graph.pos, self.length)[route[:, [0, -1]]],
            "share": share.gather(1, chosen),
            "swerve": swerve.gather(1, chosen) / self.length,
        }
        kept = between.any(1) & (swerve.abs() <= _STRAIGHT * span).all(1)
        # With no such route, the shares are those of an end, where nothing is learned.
        return TensorDict(values, [_ROUTES])[kept if kept.any() else chosen[:, 0] >= 0]
