"""Planning over the latent graph (section 3.6)."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torchrl.data import Unbounded

from mirage_tl.data.trajectories import Encodes
from mirage_tl.graph.edits import bridge_numbers
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.metric import Euclidean, LatentDistance, Metric, node_goals
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.transforms.base import Inputs, Observer, Values
from mirage_tl.transforms.imagined_routes import ImaginedRoutes
from mirage_tl.transforms.monitor import ExecutionMonitor, StallTest
from mirage_tl.transforms.rules import Location, Rule

_BRIDGE_REACH = 3.0  # a bridge is one line of nodes, which stands for the whole width of its gap


class Planner(Observer):
    """Adds `subgoal`, `latent`, `subgoal_latent` and `goal_latent` to a goal environment.

    Each step finds the nearest nodes of the state and the goal, and the rule chooses a node on the
    shortest path between them. The last subgoal is the goal itself. A step waits for the device
    only with `stall` or `imagine`, to learn whether any environment needs a new route.

    Args:
        encoder: The one whose latents the graph holds.
        graph: See `mirage_tl.graph.build`.
        metric: By default Euclidean if the graph has `pos`, and else between latents.
        rule: By default the look-ahead.
        imagine: Gives the imagined routes, and is called only if some node has no path to another.
            Without it the planner then aims at the goal.
        sensor: Nodes are found from its views alone, and the last subgoal is the goal's node.
        stall: With it, a `monitor` counts the edges that are walked, and plans round a stall.
    """

    def __init__(
        self,
        encoder: Encodes,
        graph: Data,
        metric: Metric | None = None,
        rule: Rule | None = None,
        imagine: Callable[[], ImaginedRoutes] | None = None,
        sensor: nn.Module | None = None,
        stall: StallTest | None = None,
    ) -> None:
        goals = node_goals(graph)
        latents = dict.fromkeys(("latent", "subgoal_latent", "goal_latent"), graph.x.shape[1])
        subgoal = Unbounded(goals.shape[1:], dtype=goals.dtype)
        super().__init__(encoder.in_keys, {"subgoal": subgoal, **latents})
        self.encoder, self.sensor, self.graph = encoder, sensor, graph
        self.metric = metric or (LatentDistance() if graph.pos is None else Euclidean())
        self.rule, self._goal_shape = rule or Rule(), goals.shape[1:]
        self._masked = "masked" in graph and bool(graph.masked)
        self._observed = int((bridge_numbers(graph) == 0).sum())  # new nodes come after these

        points = self.metric.nodes(graph)
        cost, next_hop = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)
        aim = self.rule.aims(_up_to_jumps(graph, next_hop), points, self.metric).contiguous()
        tables = cost, next_hop, aim
        self.monitor = stall and ExecutionMonitor(graph, tables, self.metric, self.rule, stall)
        self._connected = bool(cost.isfinite().all())
        self.imagined_routes = imagine() if imagine and not self._connected else None
        has_no_memory = type(self.rule).choose is Rule.choose  # only `choose` can keep any
        self.is_pure = has_no_memory and self._connected and not (sensor or stall)
        buffers = {
            "x": graph.x,
            "state_x": graph.state_x if "state_x" in graph else graph.x,
            "goals": goals.flatten(1),
            "points": points,
            "aim": None if self.monitor else aim,  # [goal node, node]
            "no_path": cost.isinf(),
            "key": graph.key if "key" in graph else None,
            "on_bridges": _on_bridges(graph, next_hop, self._observed),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @staticmethod
    def from_run(run: str | Path, graph: Data | None = None, **changes: Any) -> Observer:
        """The planner of a run folder or a shipped agent, over its own graph or another.

        `changes` are `planner` settings. `trust=True` lets the run import the classes it names.
        """
        from mirage_tl.runs.api import load_planner  # runs are built from this module

        return load_planner(run, graph, **changes)

    def observe(self, inputs: Inputs, last: Values) -> Values:
        latents, ends = self._encode(inputs)
        latent, achieved_latent, goal_latent = latents.unbind(-2)
        achieved, goal = self._flat_ends(inputs)
        here, target = ends.split(1, dim=-1)
        own_latent = achieved_latent if self._masked else latent  # of the kind that `x` holds
        point = self.metric.point(achieved, own_latent)

        replan = (
            (goal != last["goal"]).any(-1, keepdim=True) if last else torch.ones_like(here).bool()
        )
        plan, row = {}, target
        if self.monitor:
            plan = self.monitor(inputs["observation"], point, here, target, replan, last)
            row, replan = plan["row"], replan | plan["stalled"]
        table = self.monitor.aim if self.monitor else self.aim
        where = Location(
            here,
            target,
            replan,
            aim=lambda node: table[row, node],
            no_path=lambda node: self.no_path[target, node],
            distance=lambda nodes: self.metric.distance(point[..., None, :], self.points[nodes]),
            latent_distance=lambda nodes: (self.x[nodes] - own_latent[..., None, :]).norm(dim=-1),
        )
        plan |= self.rule.choose(where, last)
        node, at_goal = plan["node"], plan["aims_at_goal"]
        if not self._connected:
            lost = where.no_path(node)
            plan |= {"waypoint": target, "route_ended": lost}
            if self.imagined_routes:
                nodes, task = Data(x=self.x, state_x=self.state_x), [latent, goal, goal_latent]
                plan |= self.imagined_routes(nodes, where, task, lost, self.rule, last)
            node = torch.where(lost, plan["waypoint"], node)
            at_goal = torch.where(lost, plan["route_ended"], at_goal)
        destination = self.goals[target[..., 0]] if self.sensor else goal
        subgoal = torch.where(at_goal, destination, self.goals[node[..., 0]])
        return {
            "subgoal": subgoal.unflatten(-1, self._goal_shape),
            "latent": latent,
            "subgoal_latent": torch.where(at_goal, goal_latent, self.x[node[..., 0]]),
            "goal_latent": goal_latent,
            "goal": goal.clone(),  # the caller may write the next goal into the same tensor
            **plan,
        }

    def route_graph(self, inputs: Inputs) -> tuple[Data, Tensor]:
        """The graph that routes lie on, and [..., 2]: the nodes of the state and of the goal."""
        return self.graph, self._encode(inputs)[1]

    @torch.no_grad()
    def locate(self, goals: Tensor) -> Tensor:
        """[...]: the nodes that routes to [..., goal] positions end at, on the goals' device."""
        seen = goals.to(self.x.device)
        seen = self.sensor(seen) if self.sensor else seen
        nodes = self._nodes(self.encoder.encode_goal(seen)[..., None, :], [seen])
        return nodes[..., 0].to(goals.device)

    def _flat_ends(self, inputs: Inputs) -> list[Tensor]:
        """[..., goal] each: the goal that the state achieves, and the one that is desired."""
        keys = self.in_keys[-2:]  # without a position, the observation is the goal achieved
        return [inputs[key].flatten(-len(self._goal_shape)).to(self.goals.dtype) for key in keys]

    def _encode(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The latents that `encode_task` gives, and the nodes of the state and of the goal."""
        ends = self._flat_ends(inputs)
        if self.sensor:
            ends = [self.sensor(each) for each in ends]
            inputs = dict(zip(self.in_keys, [inputs["observation"], *ends], strict=True))
        latents = self.encoder.encode_task(inputs)
        position_and_goal, state_and_goal = latents[..., 1:, :], latents[..., ::2, :]
        return latents, self._nodes(position_and_goal if self._masked else state_and_goal, ends)

    def _nodes(self, latents: Tensor, seen: list[Tensor]) -> Tensor:
        """[..., n]: the nodes of [..., n, latent] values, which are those of n points."""
        if self.key is not None:
            return nearest(torch.stack(seen, dim=-2).float(), self.key)
        if self.sensor:
            return nearest(latents, self.x)
        if not len(self.on_bridges):
            return nearest(latents, self.x[: self._observed])
        # The encoder has seen nothing of a gap, so on a bridge only the position can be trusted.
        points, count = torch.stack(seen, dim=-2), self._observed
        old = nearest(points, self.goals[:count])
        new = self.on_bridges[nearest(points, self.goals[self.on_bridges])]
        from_old, from_new = ((points - self.goals[node]).norm(dim=-1) for node in (old, new))
        in_gap = from_new < _BRIDGE_REACH * from_old
        return torch.where(in_gap, new, nearest(latents, self.x[:count]))


def _up_to_jumps(graph: Data, next_hop: Tensor) -> Tensor:
    """The table, with each route cut short at the source of a `jump`: going there takes it."""
    if "jump" not in graph:
        return next_hop
    is_jump = torch.zeros_like(next_hop, dtype=torch.bool)
    is_jump[*graph.edge_index[:, graph.jump]] = True
    node = torch.arange(graph.num_nodes, device=next_hop.device)
    return torch.where(is_jump[node, next_hop], node, next_hop)


def _on_bridges(graph: Data, next_hop: Tensor, observed: int) -> Tensor:
    """[n]: the new nodes at which a state may be found. They follow the `observed` ones.

    Under tolls, these are the ones that some route passes. A robot that merely stands near any
    other would be sent on over an unconfirmed bridge, which may lead into a wall.
    """
    is_new = torch.arange(graph.num_nodes, device=next_hop.device) >= observed
    if "toll" not in graph:
        return is_new.nonzero()[:, 0]
    is_passed, (goal, node) = (
        torch.zeros_like(is_new),
        is_new[next_hop[:observed, :observed]].nonzero().T,
    )
    while len(node := next_hop[goal, node]):
        goal, node = goal[is_new[node]], node[is_new[node]]
        is_passed[node] = True
    return is_passed.nonzero()[:, 0]
