"""The policy's view of the environment: its own state and its subgoal, from the body's frame."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mirage_tl.envs.robots import Robot, capped_distance
from mirage_tl.transforms.base import Inputs, Observer, Values


def offset_to_subgoal(inputs: Inputs) -> Tensor:
    return inputs["subgoal"] - inputs["achieved_goal"].float()


class BodyFrame(Observer):
    """Adds `body_state`, and turns the `action` chosen from it back into motor commands.

    `symmetry` records which of the body's equivalent frames `body_state` is in. Unless `aimed`, the
    subgoal plays no part: the direction in `body_state` is then that of the world's x axis.
    """

    is_pure = True

    def __init__(self, robot: Robot, symmetric: bool = True, aimed: bool = True) -> None:
        super().__init__(
            ["observation", "achieved_goal", *(["subgoal"] if aimed else [])],
            {"body_state": robot.body_state_size, "symmetry": 1},
        )
        self.robot, self.symmetric, self.aimed = robot, symmetric, aimed

    def observe(self, inputs: Inputs, last: Values) -> Values:
        if self.aimed:
            offset = offset_to_subgoal(inputs)
        else:
            offset = torch.zeros_like(inputs["achieved_goal"], dtype=torch.float32)
            offset[..., 0] = 1
        state, symmetry = self.robot.body_state(inputs["observation"], offset, self.symmetric)
        return {"body_state": state, "symmetry": symmetry.float()}

    def command(self, action: Tensor, seen: Inputs) -> Tensor:
        return self.robot.from_body_frame(action.clamp(-1, 1), seen["symmetry"].long())


class Compass(Observer):
    """Adds the subgoal's `bearing`: its direction along the world's axes, and its distance."""

    is_pure = True

    def __init__(self, goal_size: int, scale: float = 1.0) -> None:
        super().__init__(["achieved_goal", "subgoal"], {"bearing": goal_size + 1})
        self.scale = scale

    def observe(self, inputs: Inputs, last: Values) -> Values:
        offset = offset_to_subgoal(inputs) / self.scale
        return {
            "bearing": torch.cat([F.normalize(offset, dim=-1), capped_distance(offset)], dim=-1)
        }


class Privileged(Observer):
    """Adds what only training may use, for a critic and for an explorer that teaches.

    These are `true_body_state` and `true_symmetry`, as an aimed `BodyFrame` gives them.
    """

    def __init__(self, robot: Robot, symmetric: bool = True) -> None:
        super().__init__(
            ["observation", "achieved_goal", "subgoal"],
            {"true_body_state": robot.body_state_size, "true_symmetry": 1},
        )
        self.robot, self.symmetric = robot, symmetric

    def observe(self, inputs: Inputs, last: Values) -> Values:
        observation, offset = inputs["observation"], offset_to_subgoal(inputs)
        state, symmetry = self.robot.body_state(observation, offset, self.symmetric)
        return {"true_body_state": state, "true_symmetry": symmetry.float()}


class Flatten(Observer):
    """For each key in `shapes`, adds its values as one row of floats, under `flat_` + the key."""

    is_pure = True

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__(list(shapes), {f"flat_{k}": math.prod(v) for k, v in shapes.items()})
        self._shapes = shapes

    def observe(self, inputs: Inputs, last: Values) -> Values:
        return {f"flat_{k}": inputs[k].flatten(-len(v)).float() for k, v in self._shapes.items()}
