"""Everything that is particular to a robot, in one description each."""

import math
from abc import ABC, abstractmethod
from functools import cache
from importlib.resources import files

import torch
from torch import Tensor


class Robot(ABC):
    """A body whose `qpos` starts with its position in goal space.

    An observation is the rest of `qpos`, then `qvel`.
    """

    observation_size: int
    stock_observation_sizes: tuple[int, ...]  # widths that start with the same values
    contact_bodies: int  # they follow the world body, and the stock observation has their forces
    goal_size: int
    action_size: int
    feature_size: int  # of `to_body_frame`
    frame_skip: int
    goal_radius: float
    stock_env: str  # the Gymnasium environment with this body and these rules

    @property
    def contact_size(self) -> int:
        return 6 * self.contact_bodies

    @abstractmethod
    def mjcf(self) -> str:
        """The path of the model, with a floor and no walls."""

    @abstractmethod
    def has_fallen(self, observation: Tensor) -> Tensor:
        """[..., 1]"""

    @abstractmethod
    def to_body_frame(
        self, observation: Tensor, offset: Tensor, symmetric: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The state and the direction of a world-frame offset, as the body sees them.

        Returns the features, [..., feature_size], and the index, [..., 1], of the symmetry of the
        body that was applied to them. That is 0, the identity, unless `symmetric`.
        """

    @abstractmethod
    def from_body_frame(self, action: Tensor, symmetry: Tensor) -> Tensor:
        """The motor command for an action that was chosen from features under `symmetry`."""


class Ant(Robot):
    """Gymnasium's ant, as `AntMaze-v5` uses it.

    An observation holds the height, the quaternion wxyz, (hip, ankle) angles for legs 1 to 4, the
    linear velocity in the world frame, the angular velocity in the body frame and the joints'
    velocities. The legs go anticlockwise from the front left, so a quarter turn maps the ant onto
    itself. Features are given in whichever of those four frames has the offset most nearly ahead:
    one gait then serves every direction.
    """

    observation_size = 27
    stock_observation_sizes = (27, 105)
    contact_bodies = 13
    goal_size = 2
    action_size = 8
    feature_size = 28
    frame_skip = 5
    goal_radius = 0.45
    stock_env = "AntMaze_UMaze-v5"

    def mjcf(self) -> str:
        return str(files("gymnasium") / "envs/mujoco/assets/ant.xml")

    def has_fallen(self, observation: Tensor) -> Tensor:
        return self._cosine_of_tilt(observation) < 0

    def _cosine_of_tilt(self, observation: Tensor) -> Tensor:
        return 1 - 2 * observation[..., 2:4].square().sum(-1, keepdim=True)

    def to_body_frame(
        self, observation: Tensor, offset: Tensor, symmetric: bool = True
    ) -> tuple[Tensor, Tensor]:
        height, quaternion, angles, linear, angular, rates = observation.split(
            (1, 4, 8, 3, 3, 8), dim=-1
        )
        w, x, y, z = quaternion.split(1, dim=-1)
        yaw = 2 * torch.atan2(z, w)  # the twist about the vertical, which favours no leg
        bearing = torch.atan2(offset[..., 1:], offset[..., :1]) - yaw
        turns = (bearing / (math.pi / 2)).round() if symmetric else torch.zeros_like(yaw)
        turn = turns * (math.pi / 2)

        # Three planar vectors turn into the chosen frame: the world's z axis and the angular
        # velocity from the body's frame, and the linear velocity from the world's.
        along = torch.cat([2 * (x * z - w * y), angular[..., :1], linear[..., :1]], dim=-1)
        across = torch.cat([2 * (y * z + w * x), angular[..., 1:2], linear[..., 1:2]], dim=-1)
        angle = torch.cat([turn, turn, turn + yaw, bearing - turn], dim=-1)
        cos, sin = angle.cos(), angle.sin()

        symmetry = turns.long().remainder(4)
        joint, sign, _, _ = _leg_relabelling(observation.device)
        joint, sign = joint[symmetry[..., 0]], sign[symmetry[..., 0]]
        features = [
            height,
            self._cosine_of_tilt(observation),
            linear[..., 2:],
            angular[..., 2:],
            cos[..., :3] * along + sin[..., :3] * across,
            cos[..., :3] * across - sin[..., :3] * along,
            angles.gather(-1, joint) * sign,
            rates.gather(-1, joint) * sign,
            cos[..., 3:],
            sin[..., 3:],
        ]
        return torch.cat(features, dim=-1), symmetry

    def from_body_frame(self, action: Tensor, symmetry: Tensor) -> Tensor:
        _, _, slot, sign = _leg_relabelling(action.device)
        return action.gather(-1, slot[symmetry[..., 0]]) * sign[symmetry[..., 0]]


@cache
def _leg_relabelling(device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Per number of quarter turns, [4, 8] each: the joint and sign that fill each slot of the
    features, then the slot and sign that drive each motor."""
    downwards = torch.tensor([1.0, 1, 1, -1, 1, -1, 1, 1])  # ankles 2 and 3 bend the other way
    motor_joint = torch.tensor([6, 7, 0, 1, 2, 3, 4, 5])  # the motors start at leg 4
    shift = 2 * torch.arange(4)[:, None]
    joint, slot = (torch.arange(8) + shift) % 8, (motor_joint - shift) % 8
    motor_sign = downwards[motor_joint].expand(4, -1)
    return joint.to(device), downwards[joint].to(device), slot.to(device), motor_sign.to(device)


ROBOTS: dict[str, Robot] = {"ant": Ant()}
