"""The rules by which a planner chooses its subgoal along a route."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mirage_tl.graph.metric import Metric
from mirage_tl.graph.paths import look_ahead
from mirage_tl.parts.base import Part
from mirage_tl.parts.values import Count, Positive
from mirage_tl.transforms.base import Values


class Location(NamedTuple):
    """Each environment's place on the graph. Nodes and flags are [..., 1]."""

    here: Tensor  # the state's nearest node
    target: Tensor  # the goal's
    replan: Tensor  # whether there is a new goal, or another reason to drop the plan
    aim: Callable[[Tensor], Tensor]  # from a node to the subgoal there, by `Rule.aims`
    no_path: Callable[[Tensor], Tensor]  # from a node to whether it has no path to the target
    distance: Callable[[Tensor], Tensor]  # from [..., n] nodes to their distances by the metric
    latent_distance: Callable[[Tensor], Tensor]  # likewise, between latents


class Rule(Part):
    """At every step, aims at the first node that is `lookahead` along the shortest path."""

    lookahead: Positive = 1.75
    """The distance along the route to the subgoal, by the metric."""

    def aims(self, next_hop: Tensor, points: Tensor, metric: Metric) -> Tensor:
        """[goals, nodes]: the subgoal at each entry of a next-hop table."""
        return look_ahead(
            next_hop, lambda a, b: metric.distance(points[a], points[b]), self.lookahead
        )

    def is_near(self, where: Location, nodes: Tensor) -> Tensor:
        """[..., n]: whether each of [..., n] nodes is too near to aim at."""
        return where.distance(nodes) < self.lookahead

    def choose(self, where: Location, last: Values) -> Values:
        """The subgoal's `node`, whether it is the goal itself (`aims_at_goal`), and any memory."""
        node = where.aim(where.here)
        return {"node": node, "aims_at_goal": node == where.target}


class Radius(Rule):
    """At every step, aims at the path's first node that is `lookahead` away in a straight line.

    Where data is sparse a path may double back, and a node far along it may lie beside the robot.
    """

    def aims(self, next_hop: Tensor, points: Tensor, metric: Metric) -> Tensor:
        away = torch.stack([metric.distance(point, points) for point in points])  # [start, node]
        start = torch.arange(len(points), device=points.device)
        # Along a path, these lengths add up to the distance from its start.
        return look_ahead(next_hop, lambda a, b: away[start, b] - away[start, a], self.lookahead)


class Threshold(Rule):
    """Algorithm 1: the path's next node is held until the latent comes within δ of it.

    The plan Π is the chain of next hops from the node that is held, so it changes only at a reset
    or a new goal.
    """

    threshold: Positive = 0.25
    """δ: the distance in latent space within which a subgoal is reached."""
    max_subgoals: Count | None = None
    """After this many subgoals, it aims at the goal."""

    def aims(self, next_hop: Tensor, points: Tensor, metric: Metric) -> Tensor:
        return next_hop

    def is_near(self, where: Location, nodes: Tensor) -> Tensor:
        return where.latent_distance(nodes) < self.threshold

    def choose(self, where: Location, last: Values) -> Values:
        node, at_goal = where.aim(where.here), where.here == where.target
        count = torch.zeros_like(node)  # of the subgoals that were reached
        if last:
            held = last["node"]
            reached = self.is_near(where, held)
            replan = where.replan | where.no_path(held)
            passed = last["aims_at_goal"] | (reached & (held == where.target))
            count = (last["count"] + reached).masked_fill(replan, 0)
            if self.max_subgoals:
                passed |= count >= self.max_subgoals
            held = torch.where(reached, where.aim(held), held)
            node, at_goal = torch.where(replan, node, held), torch.where(replan, at_goal, passed)
        return {"node": node, "aims_at_goal": at_goal, "count": count}


class Commit(Rule):
    """L3P's rule: a subgoal is held for the steps that it should take, and is then barred.

    In place of a subgoal that is barred comes the one that would follow it.
    """

    pace: Positive = 0.2
    """The distance that a step is expected to cover."""

    def choose(self, where: Location, last: Values) -> Values:
        node = where.aim(where.here)
        if last:
            barred = (node == last["node"]) & ~where.replan
            node = torch.where(barred, where.aim(node), node)
        left = (where.distance(node) / self.pace).ceil() + 1
        if last:
            held = (last["left"] > 1) & ~where.replan
            node = torch.where(held, last["node"], node)
            left = torch.where(held, last["left"] - 1, left)
        return {"node": node, "aims_at_goal": node == where.target, "left": left}
