"""Planning over the latent graph (section 3.6 and Algorithm 1)."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.config import PlannerConfig
from mirage_tl.errors import InputError
from mirage_tl.graph.build import bridge_numbers
from mirage_tl.graph.imagination import forward_route, inverse_route, policy_route
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.paths import look_ahead, shortest_paths
from mirage_tl.graph.roadmap import roadmap
from mirage_tl.models.encoder import Encoder
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel
from mirage_tl.models.view import View
from mirage_tl.runs import Run
from mirage_tl.settings import validated
from mirage_tl.transforms.base import Inputs, Observer, Values
from mirage_tl.transforms.landmarks import LandmarkPlanner
from mirage_tl.transforms.watch import Vigil, Watch

_BRIDGE_REACH = 3.0  # a bridge is one line of nodes, which stands for the whole width of its gap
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
    row: Tensor  # of the table of aims: the target's, unless the world has a plan of its own
    new_goal: Tensor  # or any other reason to drop the plan
    task: tuple[Tensor, Tensor, Tensor]  # the whole state's latent, the goal, and its latent


class Planner(Observer):
    """Adds `subgoal`, `latent`, `subgoal_latent` and `goal_latent` to a goal environment.

    In `lookahead` mode, each step snaps to the nearest node and aims a fixed way along its
    shortest path. In `threshold` mode, a subgoal is held until the latent comes within δ of it, and
    the route is planned again only at a reset or a new goal. In `commit` mode, the first mode's
    subgoal is held for the steps that it should take, and then barred from the next choice. The
    last subgoal is the goal itself.

    Where the graph has no path, `bridge` imagines a route, which is followed until the agent
    stands on a node that has one. Without a bridge the planner then aims at the goal. Only on such
    a graph does a step wait for the device, to learn whether any world needs a new route.

    With a `vigil`, a `watch` counts the edges that are walked, and plans round a subgoal that
    brings no progress. A step then waits for the device too, to learn whether any world stalled.

    With a `view`, nodes are found from views of the position and the goal alone, and the last
    subgoal is the goal's node. An agent sets `policy`, for the forward model to roll out.
    """

    def __init__(
        self,
        encoder: Encoder,
        graph: Data,
        config: PlannerConfig,
        bridge: InverseModel | ForwardModel | None = None,
        view: View | None = None,
        vigil: Vigil | None = None,
    ) -> None:
        latents = dict.fromkeys(("latent", "subgoal_latent", "goal_latent"), graph.x.shape[1])
        super().__init__(
            ["observation", "achieved_goal", "desired_goal"],
            {"subgoal": graph.pos.shape[1], **latents},
        )
        self.encoder, self.bridge, self.config = encoder, bridge, config
        self.view = view
        self.policy: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
        self._masked = bool(graph.masked)
        cost, next_hop = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)
        aims = partial(_aims, config)
        aim = aims(next_hop, graph.pos).contiguous()
        self.watch = vigil and Watch(graph, (cost, next_hop, aim), aims, config.lookahead, vigil)
        self._observed = int((bridge_numbers(graph) == 0).sum())  # new nodes come after these
        self._connected = bool(cost.isfinite().all())
        self.is_pure = config.mode == "lookahead" and self._connected and not (view or vigil)
        buffers = {
            "x": graph.x,
            "state_x": graph.state_x,
            "pos": graph.pos,
            "aim": None if self.watch else aim,  # [goal node, node]
            "no_path": cost.isinf(),
            "key": graph.key if "key" in graph else None,
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @classmethod
    def from_run(
        cls, run: str | Path | Run, graph: Data | None = None, **changes: Any
    ) -> "Planner | LandmarkPlanner":
        """The planner of a run folder or a shipped agent, over its own graph or another.

        `changes` are `planner` settings.
        """
        run = run if isinstance(run, Run) else Run.open(run).refreshed()
        config = validated(PlannerConfig, run.config.planner.model_dump() | changes)
        if config.source == "none":
            raise InputError(f"{run.folder} has no planner: its planner.source is none")
        if config.source == "landmarks":
            from mirage_tl.models.l3p import L3P  # it trains through these transforms

            return LandmarkPlanner(L3P.from_run(run).model, (graph or run.graph()).pos, config)
        encoder = Encoder.from_run(run)
        if graph is None and config.uses_graph:
            graph = run.graph()
        elif graph is None:
            graph = roadmap(run.config.env.layout, encoder.encode_goals, run.config.graph)
        vigil = Vigil(run.config.feedback.patience, run.robot.has_fallen, run.robot.scale)
        watched = config.uses_graph and run.watches(graph)
        planner = cls(encoder, graph, config, None, run.view("planner"), vigil if watched else None)
        if not planner._connected and config.bridge in _BRIDGES:
            planner.bridge = _BRIDGES[config.bridge].from_run(run)
        return planner

    def observe(self, inputs: Inputs, last: Values) -> Values:
        position, goal = inputs["achieved_goal"].float(), inputs["desired_goal"].float()
        seen = {"achieved_goal": position, "desired_goal": goal}
        if self.view is not None:
            seen = {key: self.view(point) for key, point in seen.items()}
        latents = self.encoder.encode_task(seen | {"observation": inputs["observation"]})
        latent, masked_latent, goal_latent = latents.unbind(-2)
        ends = latents[..., 1:, :] if self._masked else latents[..., ::2, :]
        here, target = self._nodes(ends, list(seen.values())).split(1, dim=-1)

        new_goal = (goal != last.get("goal", torch.nan)).any(-1, keepdim=True)
        plan, row = {}, target
        if self.watch:
            plan = self.watch(inputs["observation"], position, here, target, new_goal, last)
            row, new_goal = plan["row"], new_goal | plan["stalled"]
        own, task = masked_latent if self._masked else latent, (latent, goal, goal_latent)
        where = _Whereabouts(position, own, here, target, row, new_goal, task)

        if self.config.mode == "lookahead":
            node = self._aim(where, here)
            plan |= {"node": node, "at_goal": node == target}
        elif self.config.mode == "commit":
            plan |= self._commit(where, last)
        else:
            plan |= self._hold_subgoal(where, last)
        node, at_goal = plan["node"], plan["at_goal"]
        if not self._connected:
            lost = self.no_path[target, node]
            plan |= self._cross_gap(where, lost, last)
            node = torch.where(lost, plan["waypoint"], node)
            at_goal = torch.where(lost, plan["route_ended"], at_goal)
        destination = goal if self.view is None else self.pos[target[..., 0]]
        node = node[..., 0]
        return {
            "subgoal": torch.where(at_goal, destination, self.pos[node]),
            "latent": latent,
            "subgoal_latent": torch.where(at_goal, goal_latent, self.x[node]),
            "goal_latent": goal_latent,
            "goal": goal.clone(),  # the caller may write the next goal into the same tensor
            **plan,
        }

    @torch.no_grad()
    def locate(self, goals: Tensor) -> Tensor:
        """[...]: the nodes that routes to [..., goal] positions end at, on the goals' device."""
        seen = goals.to(self.pos.device)
        seen = seen if self.view is None else self.view(seen)
        nodes = self._nodes(self.encoder.encode_goals(seen)[..., None, :], [seen])
        return nodes[..., 0].to(goals.device)

    def _nodes(self, latents: Tensor, seen: list[Tensor]) -> Tensor:
        """[..., n]: the nodes of [..., n, latent] values, which are those of n points."""
        if self.key is not None:
            return nearest(torch.stack(seen, dim=-2), self.key)
        if self._observed == len(self.x) or self.view is not None:
            return nearest(latents, self.x)
        # The encoder has seen nothing of a gap, so on a bridge only the position can be trusted.
        points, count = torch.stack(seen, dim=-2), self._observed
        old, new = nearest(points, self.pos[:count]), count + nearest(points, self.pos[count:])
        from_old, from_new = ((points - self.pos[node]).norm(dim=-1) for node in (old, new))
        in_gap = from_new < _BRIDGE_REACH * from_old
        return torch.where(in_gap, new, nearest(latents, self.x[:count]))

    def _aim(self, where: _Whereabouts, node: Tensor) -> Tensor:
        return (self.watch or self).aim[where.row, node]

    def _is_near(self, where: _Whereabouts, nodes: Tensor) -> Tensor:
        """[..., n]: whether each of [..., n] nodes is too near to aim at."""
        if self.config.mode == "threshold":
            return (self.x[nodes] - where.latent[..., None, :]).norm(dim=-1) < self.config.threshold
        return (self.pos[nodes] - where.position[..., None, :]).norm(dim=-1) < self.config.lookahead

    def _hold_subgoal(self, where: _Whereabouts, last: Values) -> Values:
        """Algorithm 1. The plan Π is the chain of next hops from the node that is held."""
        node, at_goal = self._aim(where, where.here), where.here == where.target
        count = torch.zeros_like(node)  # of the subgoals that were reached
        if last:
            held = last["node"]
            reached = self._is_near(where, held)
            replan = where.new_goal | self.no_path[where.target, held]
            passed = last["at_goal"] | (reached & (held == where.target))
            count = (last["count"] + reached).masked_fill(replan, 0)
            if self.config.max_subgoals:
                passed |= count >= self.config.max_subgoals
            held = torch.where(reached, self._aim(where, held), held)
            node, at_goal = torch.where(replan, node, held), torch.where(replan, at_goal, passed)
        return {"node": node, "at_goal": at_goal, "count": count}

    def _commit(self, where: _Whereabouts, last: Values) -> Values:
        """L3P's rule. In place of a subgoal that is barred comes the one that would follow it."""
        node = self._aim(where, where.here)
        if last:
            barred = (node == last["node"]) & ~where.new_goal
            node = torch.where(barred, self._aim(where, node), node)
        distance = (self.pos[node[..., 0]] - where.position).norm(dim=-1, keepdim=True)
        left = (distance / self.config.pace).ceil() + 1
        if last:
            held = (last["left"] > 1) & ~where.new_goal
            node, left = (
                torch.where(held, last["node"], node),
                torch.where(held, last["left"] - 1, left),
            )
        return {"node": node, "at_goal": node == where.target, "left": left}

    def _cross_gap(self, where: _Whereabouts, lost: Tensor, last: Values) -> Values:
        """The next imagined `waypoint` of each lost world, and whether its `route_ended`."""
        if self.bridge is None:
            return {"waypoint": where.target, "route_ended": lost}
        fresh, route, cursor = lost, where.target, torch.zeros_like(where.here)
        if last:
            fresh = lost & (where.new_goal | ~last["lost"])
            route, cursor = last["route"], last["cursor"].masked_fill(fresh, 0)
        if not last or fresh.any():
            imagined = self._imagine_routes(self.bridge, where, fresh)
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

    def _imagine_routes(
        self, bridge: InverseModel | ForwardModel, where: _Whereabouts, chosen: Tensor
    ) -> Tensor:
        graph = Data(x=self.x, state_x=self.state_x)
        start, target = where.here[chosen], where.target[chosen]
        if isinstance(bridge, InverseModel):
            return inverse_route(graph, bridge, start, target)
        if self.config.forward_actions == "random" or not (policy := self.policy):
            return forward_route(graph, bridge, start, target)
        latent, *goal = (values[chosen[..., 0]] for values in where.task)
        return policy_route(graph, bridge, latent, target, lambda now: policy(now, *goal))


def _aims(config: PlannerConfig, next_hop: Tensor, positions: Tensor) -> Tensor:
    """The subgoal at each entry of a next-hop table."""
    if config.mode == "threshold":
        return next_hop
    return look_ahead(next_hop, positions, config.lookahead)
