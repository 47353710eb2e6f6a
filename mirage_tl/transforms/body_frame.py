"""The policy's view of the world: its own state and its subgoal, from the body's frame."""

import torch
from tensordict import TensorDictBase

from mirage_tl.envs.robots import Robot
from mirage_tl.transforms.base import Observer, Values

_FAR = 3.0  # metres: all subgoals beyond this look alike


class BodyFrame(Observer):
    """Adds `body_state`, and turns the `action` chosen from it back into motor commands.

    `symmetry` records which of the body's equivalent frames `body_state` is in.
    """

    def __init__(self, robot: Robot) -> None:
        super().__init__(
            ["observation", "achieved_goal", "subgoal"],
            {"body_state": robot.feature_size + 1, "symmetry": 1},
        )
        self.robot = robot

    def observe(self, inputs: TensorDictBase, last: Values) -> Values:
        observation = inputs.get("observation")[..., : self.robot.observation_size].float()
        offset = inputs.get("subgoal") - inputs.get("achieved_goal").float()
        features, symmetry = self.robot.to_body_frame(observation, offset)
        distance = offset.norm(dim=-1, keepdim=True).clamp(max=_FAR)
        return {"body_state": torch.cat([features, distance], dim=-1), "symmetry": symmetry.float()}

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        action, symmetry = tensordict.get("action").clamp(-1, 1), tensordict.get("symmetry").long()
        return tensordict.set("action", self.robot.from_body_frame(action, symmetry))
