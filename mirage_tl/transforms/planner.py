"""Planning over the latent graph (section 3.6 and Algorithm 1)."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tensordict import TensorDictBase
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.config import PlannerConfig, validated
from mirage_tl.graph.imagination import forward_route, inverse_route
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.paths import look_ahead, shortest_paths
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.runs import Run
from mirage_tl.transforms.base import Observer, Values

_BRIDGES: dict[str, type[InverseModel | ForwardModel]] = {
    "inverse": InverseModel,
    "forward": ForwardModel,
}


class _Whereabouts(NamedTuple):
    """Each world's place on the graph. Node indices and flags are [..., 1]."""

    position: Tensor
    latent: Tensor  # of the kind that the graph clusters
    here: Tensor  # the nearest node
    target: Tensor  # the goal's nearest node
    new_goal: Tensor


class Planner(Observer):
    """Adds `subgoal`, `latent`, `subgoal_latent` and `goal_latent` to a goal environment.

    In `lookahead` mode, each step snaps to the nearest node and aims a fixed way along its
    shortest path. In `threshold` mode, a subgoal is held until the latent comes within δ of it, and
    the route is planned again only at a reset or a new goal. The last subgoal is the goal itself.

    Where the graph has no path, `bridge` imagines a route, which is followed until the agent
    stands on a node that has one. Without a bridge the planner then aims at the goal. Only on such
    a graph does a step wait for the device, to learn whether any world needs a new route.
    """

    def __init__(
        self,
        encoder: Encoder,
        graph: Data,
        config: PlannerConfig,
        bridge: InverseModel | ForwardModel | None = None,
    ) -> None:
        latents = dict.fromkeys(("latent", "subgoal_latent", "goal_latent"), graph.x.shape[1])
        super().__init__(
            ["observation", "achieved_goal", "desired_goal"],
            {"subgoal": graph.pos.shape[1], **latents},
        )
        self.encoder, self.bridge, self.config = encoder, bridge, config
        self._masked = bool(graph.masked)
        cost, next_hop = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)
        if config.mode == "lookahead":
            next_hop = look_ahead(next_hop, graph.pos, config.lookahead)
        self._connected = bool(cost.isfinite().all())
        buffers = {
            "x": graph.x,
            "state_x": graph.state_x,
            "pos": graph.pos,
            "aim": next_hop.contiguous(),  # [goal node, node]
            "no_path": cost.isinf(),
            "views": torch.tensor([[False], [True], [True]], device=graph.x.device),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @classmethod
    def from_run(cls, source: str | Path | Run, **changes: Any) -> "Planner":
        """The planner of a run folder or a shipped agent. `changes` are `planner` settings."""
        run = Run.open(source)
        config = validated(PlannerConfig, run.config.planner.model_dump() | changes)
        planner = cls(Encoder.from_run(run), run.graph(), config)
        if not planner._connected and config.bridge in _BRIDGES:
            planner.bridge = _BRIDGES[config.bridge].from_run(run)
        return planner

    def observe(self, inputs: TensorDictBase, last: Values) -> Values:
        size = self.encoder.sizes["observation"]
        goal = inputs.get("desired_goal").float()
        state = torch.cat(
            [inputs.get("observation")[..., :size], inputs.get("achieved_goal")], dim=-1
        ).float()
        # One pass encodes the state, its position alone, and the goal: [..., 3, latent].
        latents = self.encoder(torch.stack([state, state, F.pad(goal, (size, 0))], -2), self.views)
        latent, goal_latent = latents[..., 0, :], latents[..., 2, :]
        ends = latents[..., 1:, :] if self._masked else latents[..., ::2, :]
        here, target = nearest(ends, self.x).split(1, dim=-1)

        new_goal = (goal != last.get("goal", torch.nan)).any(-1, keepdim=True)
        where = _Whereabouts(state[..., size:], ends[..., 0, :], here, target, new_goal)

        if self.config.mode == "lookahead":
            node = self.aim[target, here]
            plan = {"node": node, "at_goal": node == target}
        else:
            plan = self._hold_subgoal(where, last)
        node, at_goal = plan["node"], plan["at_goal"]
        if not self._connected:
            lost = self.no_path[target, node]
            plan |= self._cross_gap(where, lost, last)
            node = torch.where(lost, plan["waypoint"], node)
            at_goal = torch.where(lost, plan["route_ended"], at_goal)
        return {
            "subgoal": torch.where(at_goal, goal, self.pos[node[..., 0]]),
            "latent": latent,
            "subgoal_latent": torch.where(at_goal, goal_latent, self.x[node[..., 0]]),
            "goal_latent": goal_latent,
            "goal": goal.clone(),  # the caller may write the next goal into the same tensor
            **plan,
        }

    def _is_near(self, where: _Whereabouts, nodes: Tensor) -> Tensor:
        """[..., n]: whether each of [..., n] nodes is too near to aim at."""
        if self.config.mode == "threshold":
            return (self.x[nodes] - where.latent[..., None, :]).norm(dim=-1) < self.config.threshold
        return (self.pos[nodes] - where.position[..., None, :]).norm(dim=-1) < self.config.lookahead

    def _hold_subgoal(self, where: _Whereabouts, last: Values) -> Values:
        """Algorithm 1. The plan Π is the chain of next hops from the node that is held."""
        node, at_goal = self.aim[where.target, where.here], where.here == where.target
        if last:
            held = last["node"]
            reached = self._is_near(where, held)
            replan = where.new_goal | self.no_path[where.target, held]
            passed = last["at_goal"] | (reached & (held == where.target))
            held = torch.where(reached, self.aim[where.target, held], held)
            node, at_goal = torch.where(replan, node, held), torch.where(replan, at_goal, passed)
        return {"node": node, "at_goal": at_goal}

    def _cross_gap(self, where: _Whereabouts, lost: Tensor, last: Values) -> Values:
        """The next imagined `waypoint` of each lost world, and whether its `route_ended`."""
        if self.bridge is None:
            return {"waypoint": where.target, "route_ended": lost}
        fresh, route, cursor = lost, where.target, torch.zeros_like(where.here)
        if last:
            fresh = lost & (where.new_goal | ~last["lost"])
            route, cursor = last["route"], last["cursor"].masked_fill(fresh, 0)
        if not last or fresh.any():
            imagine: Any = inverse_route if isinstance(self.bridge, InverseModel) else forward_route
            graph = Data(x=self.x, state_x=self.state_x)
            imagined = imagine(graph, self.bridge, where.here[fresh], where.target[fresh])
            route = route.expand(*lost.shape[:-1], imagined.shape[1]).clone()
            route[fresh[..., 0]] = imagined

        # Move past the waypoints that are near, up to the first that is not.
        length = route.shape[-1]
        behind = torch.arange(length, device=route.device) < cursor
        cursor = (behind | self._is_near(where, route)).long().cumprod(-1).sum(-1, keepdim=True)
        return {
            "waypoint": route.gather(-1, cursor.clamp(max=length - 1)),
            "route_ended": cursor == length,
            "lost": lost,
            "route": route,
            "cursor": cursor,
        }
