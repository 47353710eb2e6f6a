"""Subgoals for exploring, which need no graph."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mirage_tl.transforms.base import Inputs, Observer, Values

NEAREST, FARTHEST = 0.5, 3.0  # metres: the range that a planner's subgoals will span
_NEAREST_PLACE, _FARTHEST_PLACE = 1.5, 6.0  # metres
_DRAWS = 8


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


class VisitedPlaces(Observer):
    """Adds a `subgoal` where the robot of another environment stood, a few metres away.

    It is held until it is reached, or for `most_steps`. Unlike a random heading, it seldom leads
    into a wall, so the robot learns to run and to hit a point.
    """

    def __init__(self, goal_size: int, radius: float, most_steps: int, scale: float = 1.0) -> None:
        super().__init__(["achieved_goal"], {"subgoal": goal_size})
        self.radius, self.most_steps, self.scale = radius, most_steps, scale
        self._places: Tensor | None = None

    def observe(self, inputs: Inputs, last: Values) -> Values:
        position = inputs["achieved_goal"].float()
        if last or self._places is None:  # a partial reset shows only some of the environments
            self._places = position.flatten(end_dim=-2)
        shape = (*position.shape[:-1], _DRAWS)
        places = self._places[torch.randint(len(self._places), shape, device=position.device)]
        distance = (places - position[..., None, :]).norm(dim=-1, keepdim=True) / self.scale
        best = (
            (distance - distance.clamp(_NEAREST_PLACE, _FARTHEST_PLACE))
            .abs()
            .argmin(-2, keepdim=True)
        )
        subgoal = places.take_along_dim(best, dim=-2)[..., 0, :]
        age = torch.zeros_like(position[..., :1])
        if last:
            held = (last["subgoal"] - position).norm(dim=-1, keepdim=True) > self.radius
            held &= last["age"] < self.most_steps
            subgoal, age = torch.where(held, last["subgoal"], subgoal), (last["age"] + 1) * held
        return {"subgoal": subgoal, "age": age}
