"""Execution feedback within an episode: counting walked edges, and planning round a stall."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from mirage_tl.graph.metric import Metric
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.transforms.base import Values
from mirage_tl.transforms.rules import Rule

_PROGRESS = 0.25  # units nearer the subgoal
_PASSING = 1.0  # units: an edge is walked if the robot gets to a node this near its end
_REMEMBERED = 32  # failed edges, by each environment
_AVOIDANCE = 100.0  # times its cost. An edge that failed is still used if there is no other way.


class StallTest(NamedTuple):
    """A subgoal is dropped after `patience` steps with no progress, unless the robot is down."""

    patience: int
    has_fallen: Callable[[Tensor], Tensor]
    unit: float = 1.0  # in the metric, the length that a metre is to the ant


class ExecutionMonitor(nn.Module):
    """Counts each edge's `attempts` and `successes`, and gives environments their `row`.

    The tables `cost`, `next_hop` and `aim` have a row for each goal node, and then one for each
    world. One that has stalled plans in its own row, round the edges that it failed on. It
    forgets observed edges at its next goal, and imagined ones when its episode ends. The counts
    change no plan, so environments never teach one another: `graph.feedback.revised` learns from
    them.
    """

    cost: Tensor
    next_hop: Tensor
    aim: Tensor
    points: Tensor
    edge_index: Tensor
    edge_weight: Tensor
    edge_length: Tensor
    imagined: Tensor
    keys: Tensor
    edge_of_key: Tensor
    attempts: Tensor
    successes: Tensor

    def __init__(
        self,
        graph: Data,
        tables: tuple[Tensor, Tensor, Tensor],
        metric: Metric,
        rule: Rule,
        stall: StallTest,
    ) -> None:
        super().__init__()
        self._metric, self._rule, self._stall = metric, rule, stall
        keys, order = (graph.edge_index[0] * graph.num_nodes + graph.edge_index[1]).sort()
        # One more entry stands for "no edge": it has the index -1, and is never looked up by key.
        buffers = {
            **dict(zip(("cost", "next_hop", "aim"), tables, strict=True)),
            **{name: graph[name] for name in ("edge_index", "edge_weight")},
            "points": metric.nodes(graph),
            "edge_length": metric.lengths(graph, graph.edge_index),
            "imagined": F.pad(graph.imagined, (0, 1)),
            "keys": keys,
            "edge_of_key": F.pad(order, (0, 1)),
            "attempts": order.new_zeros(len(order) + 1),
            "successes": order.new_zeros(len(order) + 1),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def counts(self) -> tuple[Tensor, Tensor]:
        """[edges] each: the attempts and successes of all environments so far."""
        return self.attempts[:-1], self.successes[:-1]

    def forward(
        self,
        observation: Tensor,
        point: Tensor,
        here: Tensor,
        target: Tensor,
        new_goal: Tensor,
        last: Values,
    ) -> Values:
        """The world's `row`, whether it has just `stalled`, and what to remember: [..., width]."""
        row, stalled, afresh = target, torch.zeros_like(new_goal), torch.ones_like(new_goal)
        failed = here.new_full((*here.shape[:-1], _REMEMBERED), -1)
        if last:
            stalled = (last["waited"] >= self._stall.patience) & ~new_goal
            failed = last["failed"].masked_fill(new_goal & ~self.imagined[last["failed"]], -1)
            avoids = (failed >= 0).any(-1, keepdim=True)
            row = torch.where(avoids & ~new_goal, last["row"], target)
            if (due := stalled | (new_goal & avoids)).any():
                row, failed = self._replan(due, stalled, row, failed, here, target)
            afresh = new_goal | stalled | self._stall.has_fallen(observation.float())
        now = {"row": row, "stalled": stalled, "failed": failed}
        now |= self._progress(point, here, row, afresh, last)
        return now | self._walk(here, row, afresh, last)

    def _progress(
        self, point: Tensor, here: Tensor, row: Tensor, afresh: Tensor, last: Values
    ) -> Values:
        """Progress is a node nearer the goal than any before or, between nodes, ground gained."""
        cost, gap = self.cost[row, here], self._distance(point, self.aim[row, here])
        if not last:
            return {"least_cost": cost, "least_gap": gap, "waited": torch.zeros_like(here)}
        onward = afresh | (cost < last["least_cost"])
        progress = onward | (gap < last["least_gap"] - _PROGRESS * self._stall.unit)
        return {
            "least_cost": torch.where(onward, cost, last["least_cost"]),
            "least_gap": torch.where(progress, gap, last["least_gap"]),
            "waited": (last["waited"] + 1).masked_fill(progress, 0),
        }

    def _walk(self, here: Tensor, row: Tensor, afresh: Tensor, last: Values) -> Values:
        """Follows one edge at a time, until the robot is as near the goal as that edge's end."""
        end = self.next_hop[row, here]
        edge = self._edge(here, end)
        if last:
            passed = self.cost[row, here] <= self.cost[row, last["end"]]
            aside = self._distance(self.points[here[..., 0]], last["end"])
            walked = passed & ~afresh & (aside < _PASSING * self._stall.unit)
            for counts in (self.attempts, self.successes):
                counts.index_put_((last["edge"],), walked.long(), accumulate=True)
            held = ~(passed | afresh)
            edge, end = torch.where(held, last["edge"], edge), torch.where(held, last["end"], end)
        return {"edge": edge, "end": end}

    def _distance(self, point: Tensor, node: Tensor) -> Tensor:
        return self._metric.distance(point, self.points[node[..., 0]])[..., None]

    def _edge(self, start: Tensor, end: Tensor) -> Tensor:
        edge = self.edge_of_key[torch.searchsorted(self.keys, start * len(self.points) + end)]
        return edge.masked_fill(start == end, -1)

    def _replan(
        self,
        due: Tensor,
        stalled: Tensor,
        row: Tensor,
        failed: Tensor,
        here: Tensor,
        target: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Each environment that is `due` has its own costs, so each needs a search. Few ever are.

        The searches run on the host: a GPU is quick only at many goals with the same costs.
        """
        nodes, edge_index, points = len(self.points), self.edge_index.cpu(), self.points.cpu()
        if (missing := nodes + due.numel() - len(self.cost)) > 0:
            tables = self.cost, self.next_hop, self.aim
            self.cost, self.next_hop, self.aim = (F.pad(t, (0, 0, 0, missing)) for t in tables)
        rows, memories = row.flatten().clone(), failed.reshape(-1, _REMEMBERED).clone()
        for world in due.flatten().nonzero()[:, 0].tolist():
            if stalled.flatten()[world]:
                blamed = self._blame(rows[world], here.flatten()[world])
                self.attempts[blamed] += 1
                kept = memories[world][memories[world] >= 0]
                memories[world] = torch.cat([blamed, kept, memories[world]])[:_REMEMBERED]
            factor = torch.ones_like(self.attempts, dtype=self.edge_weight.dtype)
            factor[memories[world]] = _AVOIDANCE
            weight, goal = self.edge_weight * factor[:-1], target.flatten()[world, None]
            cost, next_hop = shortest_paths(edge_index, weight.cpu(), nodes, goal.cpu())
            own = rows[world] = nodes + world
            self.cost[own], self.next_hop[own] = cost[0], next_hop[0]
            self.aim[own] = self._rule.aims(next_hop, points, self._metric)[0]
        return rows.view_as(row), memories.view_as(failed)

    def _blame(self, row: Tensor, node: Tensor) -> Tensor:
        """The imagined edges on the way to the subgoal or, if there are none, all of them."""
        ahead, length = [], 0.0
        while length < self._rule.lookahead and (onward := self.next_hop[row, node]) != node:
            ahead.append(int(self._edge(node, onward)))
            node, length = onward, length + float(self.edge_length[ahead[-1]])
        edges = node.new_tensor(ahead)
        return edges[self.imagined[edges]] if self.imagined[edges].any() else edges
