"""Subgoals for exploring, which need no graph."""

import torch
import torch.nn.functional as F

from mirage_tl.transforms.base import Inputs, Observer, Values

NEAREST, FARTHEST = 0.5, 3.0  # metres: the range that a planner's subgoals will span


class RandomHeading(Observer):
    """Adds a `subgoal` at a random offset, which is redrawn every `mean_steps` on average."""

    def __init__(self, goal_size: int, mean_steps: int, scale: float = 1.0) -> None:
        super().__init__(["achieved_goal"], {"subgoal": goal_size})
        self.mean_steps, self.scale = mean_steps, scale

    def observe(self, inputs: Inputs, last: Values) -> Values:
        position = inputs["achieved_goal"].float()
        distance = torch.empty_like(position[..., :1]).uniform_(NEAREST, FARTHEST)
        offset = self.scale * distance * F.normalize(torch.randn_like(position), dim=-1)
        if last:
            turning = torch.rand_like(distance) < 1 / self.mean_steps
            offset = torch.where(turning, offset, last["offset"])
        return {"subgoal": position + offset, "offset": offset}
