"""Subgoals for learning to walk that are mostly within reach, and need no graph."""

import torch
from torch import Tensor

from mirage_tl.transforms.base import Inputs, Observer, Values

_NEAREST, _FARTHEST = 1.5, 6.0  # metres
_DRAWS = 8


class VisitedPlaces(Observer):
    """Adds a `subgoal` where the robot of another world stood, a few metres away.

    It is held until it is reached, or for `most_steps`. Unlike a random heading, it seldom leads
    into a wall, so the robot learns to run and to hit a point.
    """

    def __init__(self, goal_size: int, radius: float, most_steps: int, scale: float = 1.0) -> None:
        super().__init__(["achieved_goal"], {"subgoal": goal_size})
        self.radius, self.most_steps, self.scale = radius, most_steps, scale
        self._places: Tensor | None = None

    def observe(self, inputs: Inputs, last: Values) -> Values:
        position = inputs["achieved_goal"].float()
        if last or self._places is None:  # a partial reset shows only some of the worlds
            self._places = position.flatten(end_dim=-2)
        shape = (*position.shape[:-1], _DRAWS)
        places = self._places[torch.randint(len(self._places), shape, device=position.device)]
        distance = (places - position[..., None, :]).norm(dim=-1, keepdim=True) / self.scale
        best = (distance - distance.clamp(_NEAREST, _FARTHEST)).abs().argmin(-2, keepdim=True)
        subgoal = places.take_along_dim(best, dim=-2)[..., 0, :]
        age = torch.zeros_like(position[..., :1])
        if last:
            held = (last["subgoal"] - position).norm(dim=-1, keepdim=True) > self.radius
            held &= last["age"] < self.most_steps
            subgoal, age = torch.where(held, last["subgoal"], subgoal), (last["age"] + 1) * held
        return {"subgoal": subgoal, "age": age}
