"""L3P's online planner."""

from typing import Protocol

import torch
from torch import Tensor

from mirage_tl.blocks import in_blocks
from mirage_tl.config import PlannerConfig
from mirage_tl.graph.landmarks import FAR, costs_to_goal, cut_off, edge_costs, soft_floyd
from mirage_tl.transforms.base import Inputs, Observer, Values

_BLOCK = 2**21  # worlds x landmarks x landmarks searched at once


class Distances(Protocol):
    def steps_to(self, observation: Tensor, position: Tensor, goal: Tensor) -> Tensor: ...
    def steps_between(self, start: Tensor, goal: Tensor) -> Tensor: ...
    def encode(self, goal: Tensor) -> Tensor: ...


class LandmarkPlanner(Observer):
    """Adds `subgoal`, `latent`, `subgoal_latent` and `goal_latent`, as `Planner` does.

    Each new goal starts a search, for every landmark's cost h to it. The subgoal is the landmark or
    goal with the least e + h, where e is the model's count of the steps from the state. In `commit`
    mode it is held for e + 1 steps, and then barred from the next choice. A goal within `direct`
    steps is aimed at with no commitment. A step waits for the device, to learn who must choose.
    """

    landmarks: Tensor
    tables: Tensor

    def __init__(self, model: Distances, landmarks: Tensor, config: PlannerConfig) -> None:
        latent = model.encode(landmarks).shape[-1]
        latents = dict.fromkeys(("latent", "subgoal_latent", "goal_latent"), latent)
        super().__init__(
            ["observation", "achieved_goal", "desired_goal"],
            {"subgoal": landmarks.shape[-1], **latents},
        )
        self.model, self.config = model, config
        with torch.no_grad():
            costs = edge_costs(model.steps_between(landmarks[:, None], landmarks), config.cutoff)
        self.register_buffer("landmarks", landmarks.detach(), persistent=False)
        self.register_buffer("tables", soft_floyd(costs, config.temperature), persistent=False)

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

    def _search(self, goals: Tensor) -> Tensor:
        """h: [goals, landmarks]"""
        steps = self.model.steps_between(self.landmarks, goals[:, None]).relu()
        last_leg = cut_off(steps, self.config.cutoff)
        return costs_to_goal(self.tables, last_leg, self.config.temperature)

    def _choose(
        self, observation: Tensor, position: Tensor, goal: Tensor, costs: Tensor, barred: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[worlds, 1] each: the node, or -1 for a goal that is near, and the steps to hold it."""
        config = self.config
        node, held = torch.full_like(barred, -1), torch.zeros_like(goal[:, :1])
        far = self.model.steps_to(observation, position, goal) > config.direct
        if not far.any():
            return node, held
        nodes = torch.cat([self.landmarks.expand(int(far.sum()), -1, -1), goal[far, None]], dim=1)
        observation, position = (
            each[far, None].expand(-1, nodes.shape[1], -1) for each in (observation, position)
        )
        steps = self.model.steps_to(observation, position, nodes).relu()
        commits = config.mode == "commit"
        bar = (torch.arange(nodes.shape[1], device=goal.device) == barred[far]) & commits
        totals = cut_off(steps + 2 * FAR * bar, config.cutoff)
        totals[:, :-1] += costs[far]
        node[far] = best = totals.argmin(-1, keepdim=True)
        if commits:
            held[far] = steps.gather(-1, best).clamp(max=config.cutoff or FAR).ceil() + 1
        return node, held
