"""L3P's online planner."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.blocks import in_blocks
from mirage_tl.graph.landmarks import (
    FAR,
    costs_to_goal,
    cut_off,
    edge_costs,
    landmark_graph,
    soft_floyd,
)
from mirage_tl.transforms.base import Inputs, Observer, Values

_BLOCK = 2**21  # environments x landmarks x landmarks searched at once


class Distances(Protocol):
    def steps_to(self, observation: Tensor, position: Tensor, goal: Tensor) -> Tensor: ...
    def steps_between(self, start: Tensor, goal: Tensor) -> Tensor: ...
    def encode(self, goal: Tensor) -> Tensor: ...


class Search(NamedTuple):
    """How routes over landmarks are found and followed. The `planner` settings explain each."""

    commit: bool = True
    cutoff: float | None = 40.0
    direct: float = 10.0
    temperature: float = 1.1


class LandmarkPlanner(Observer):
    """Adds `subgoal`, `latent`, `subgoal_latent` and `goal_latent`, as `Planner` does.

    Each new goal starts a search, for every landmark's cost h to it. The subgoal is the landmark or
    goal with the least e + h, where e is the model's count of the steps from the state. With
    `commit` it is held for e + 1 steps, and then barred from the next choice. A goal within
    `direct` steps is aimed at with no commitment. A step waits for the device, to learn who must
    choose.
    """

    landmarks: Tensor
    tables: Tensor

    def __init__(self, model: Distances, landmarks: Tensor, search: Search) -> None:
        latent = model.encode(landmarks).shape[-1]
        latents = dict.fromkeys(("latent", "subgoal_latent", "goal_latent"), latent)
        super().__init__(
            ["observation", "achieved_goal", "desired_goal"],
            {"subgoal": landmarks.shape[-1], **latents},
        )
        self.model, self.search = model, search
        with torch.no_grad():
            steps = model.steps_between(landmarks[:, None], landmarks)
            self.graph = landmark_graph(model.encode(landmarks), landmarks, steps, search.cutoff)
        costs = edge_costs(steps, search.cutoff)
        self.register_buffer("landmarks", landmarks.detach(), persistent=False)
        self.register_buffer("tables", soft_floyd(costs, search.temperature), persistent=False)

    def observe(self, inputs: Inputs, last: Values) -> Values:
        observation, position, goal = (inputs[key].float() for key in self.in_keys)
        count = len(self.landmarks)  # which is also the goal's number
        new_goal = (goal != last.get("goal", torch.nan)).any(-1)
        costs = last.get("costs", goal.new_zeros(*goal.shape[:-1], count))
        if new_goal.any():
            costs = costs.clone()
            costs[new_goal] = in_blocks(self._search, goal[new_goal], _BLOCK // count**2)
        # Nothing is held at a new goal, so nothing is barred.
        node = torch.where(new_goal[..., None], -1, last.get("node", -1))
        left = torch.where(new_goal[..., None], 0.0, last.get("left", 0.0) - 1)

        if (due := left[..., 0] <= 0).any():
            chosen = (each[due] for each in (observation, position, goal, costs, node))
            node[due], left[due] = self._choose(*chosen)
        aims_at_goal = (node == count) | (node < 0)
        subgoal = torch.where(aims_at_goal, goal, self.landmarks[node[..., 0] % count])
        codes = self.model.encode(torch.stack([position, subgoal, goal]))
        latents = dict(zip(("latent", "subgoal_latent", "goal_latent"), codes, strict=True))
        plan = {"costs": costs, "node": node, "left": left}
        return {"subgoal": subgoal, "goal": goal.clone(), **latents, **plan}

    def route_graph(self, inputs: Inputs) -> tuple[Data, Tensor]:
        """The graph, and [..., 2]: the landmarks that are fewest steps from the state and goal."""
        position, goal = (inputs[key][..., None, :] for key in ("achieved_goal", "desired_goal"))
        legs = (
            self.model.steps_between(position, self.landmarks),
            self.model.steps_between(self.landmarks, goal),
        )
        return self.graph, torch.stack(legs, dim=-2).argmin(-1)

    def _search(self, goals: Tensor) -> Tensor:
        """h: [goals, landmarks]"""
        steps = self.model.steps_between(self.landmarks, goals[:, None]).relu()
        last_leg = cut_off(steps, self.search.cutoff)
        return costs_to_goal(self.tables, last_leg, self.search.temperature)

    def _choose(
        self, observation: Tensor, position: Tensor, goal: Tensor, costs: Tensor, barred: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[envs, 1] each: the node, or -1 for a goal that is near, and the steps to hold it."""
        search = self.search
        node, held = torch.full_like(barred, -1), torch.zeros_like(goal[:, :1])
        far = self.model.steps_to(observation, position, goal) > search.direct
        if not far.any():
            return node, held
        nodes = torch.cat([self.landmarks.expand(int(far.sum()), -1, -1), goal[far, None]], dim=1)
        observation, position = (
            each[far, None].expand(-1, nodes.shape[1], -1) for each in (observation, position)
        )
        steps = self.model.steps_to(observation, position, nodes).relu()
        commits = search.commit
        bar = (torch.arange(nodes.shape[1], device=goal.device) == barred[far]) & commits
        totals = cut_off(steps + 2 * FAR * bar, search.cutoff)
        totals[:, :-1] += costs[far]
        node[far] = best = totals.argmin(-1, keepdim=True)
        if commits:
            held[far] = steps.gather(-1, best).clamp(max=search.cutoff or FAR).ceil() + 1
        return node, held
