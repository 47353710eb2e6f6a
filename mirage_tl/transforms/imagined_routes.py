"""Routes that a world model imagines at plan time, where the graph has no path (section 3.6)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from mirage_tl.graph.imagination import forward_route, inverse_route, policy_route
from mirage_tl.transforms.base import Values
from mirage_tl.transforms.rules import Location, Rule


class ImaginedRoutes(nn.Module):
    """Follows an imagined route until the robot stands on a node that has a path."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def imagine(self, graph: Data, start: Tensor, target: Tensor, task: list[Tensor]) -> Tensor:
        """[n, steps] nodes from [n] starts to targets.

        `task` holds the whole states' latents, the goals, and the goals' latents.
        """
        raise NotImplementedError

    def forward(
        self,
        graph: Data,
        where: Location,
        task: list[Tensor],
        lost: Tensor,
        rule: Rule,
        last: Values,
    ) -> Values:
        """The next `waypoint` of each environment that is `lost`, and whether its `route_ended`."""
        fresh, route, cursor = lost, where.target, torch.zeros_like(where.here)
        if last:
            fresh = lost & (where.replan | ~last["lost"])
            route, cursor = last["route"], last["cursor"].masked_fill(fresh, 0)
        if not last or fresh.any():
            task = [values[fresh[..., 0]] for values in task]
            imagined = self.imagine(graph, where.here[fresh], where.target[fresh], task)
            route = route.expand(*lost.shape[:-1], imagined.shape[1]).clone()
            route[fresh[..., 0]] = imagined

        # Move past the waypoints that are near, up to the first that is not.
        length = route.shape[-1]
        behind = torch.arange(length, device=route.device) < cursor
        cursor = (behind | rule.is_near(where, route)).long().cumprod(-1).sum(-1, keepdim=True)
        return {
            "waypoint": route.gather(-1, cursor.clamp(max=length - 1)),
            "route_ended": cursor == length,
            "lost": lost,
            "route": route,
            "cursor": cursor,
        }


class InverseRoutes(ImaginedRoutes):
    """The inverse model predicts the waypoints."""

    def imagine(self, graph: Data, start: Tensor, target: Tensor, task: list[Tensor]) -> Tensor:
        return inverse_route(graph, self.model, start, target)


class ForwardRoutes(ImaginedRoutes):
    """The forward model rolls out random actions."""

    def imagine(self, graph: Data, start: Tensor, target: Tensor, task: list[Tensor]) -> Tensor:
        return forward_route(graph, self.model, start, target)


class PolicyRoutes(ForwardRoutes):
    """The forward model rolls out the `policy`, as in the paper, once an agent has set that."""

    policy: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None

    def imagine(self, graph: Data, start: Tensor, target: Tensor, task: list[Tensor]) -> Tensor:
        if not (policy := self.policy):
            return super().imagine(graph, start, target, task)
        latent, *goal = task
        return policy_route(graph, self.model, latent, target, lambda now: policy(now, *goal))
