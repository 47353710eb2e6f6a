"""Everything that is particular to a robot, in one description each."""

import math
from abc import ABC, abstractmethod
from functools import cache
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

import mujoco
import torch
import torch.nn.functional as F
from torch import Tensor

from mirage_tl.config import BodyConfig, EnvConfig
from mirage_tl.envs.maze import CELL_SIZE
from mirage_tl.errors import InputError


class Robot(ABC):
    """A body whose `qpos` starts with its position in goal space.

    An observation is `qpos` from `observed_from` on, then `qvel`.
    """

    observation_size: int
    stock_observation_sizes: tuple[int, ...]  # widths that start with the same values
    contact_bodies = 0  # they follow the world body, and the stock observation has their forces
    goal_size: int
    action_size: int
    feature_size: int  # of `to_body_frame`
    frame_skip: int
    goal_radius: float
    stock_env: str | None = None  # the Gymnasium-Robotics environment with this body
    observed_from = 2
    scale = 1.0  # of its mazes, against the ants'
    wall_height = 2.0
    reset_noise = 0.0  # on `qpos`, uniform within ±this, and on `qvel`, with this deviation
    speed_limit: float | None = None  # `qvel` is clipped to this before each action
    step_seconds: float | None = None
    velocity = slice(0)  # of the position, within an observation

    @property
    def contact_size(self) -> int:
        return 6 * self.contact_bodies

    @abstractmethod
    def model(self) -> mujoco.MjSpec:
        """The body, with a floor and no walls."""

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

    def action_in_body_frame(self, command: Tensor, symmetry: Tensor) -> Tensor:
        """The inverse of `from_body_frame`, which only reorders values and changes their signs."""
        slots = torch.arange(1, self.action_size + 1).to(command).expand_as(command)
        moved = self.from_body_frame(slots, symmetry)
        return torch.empty_like(command).scatter(-1, moved.abs().long() - 1, command * moved.sign())


class Ant(Robot):
    """Gymnasium's ant, as `AntMaze-v5` uses it.

    An observation holds the height, the quaternion wxyz, (hip, ankle) angles for legs 1 to 4, the
    linear velocity in the world frame, the angular velocity in the body frame and the joints'
    velocities. The legs go anticlockwise from the front left, so a quarter turn maps the ant onto
    itself. Features are given in whichever of those four frames has the offset most nearly ahead:
    one gait then serves every direction.
    """

    observation_size = 27
    stock_observation_sizes: tuple[int, ...] = (27, 105)
    contact_bodies = 13
    goal_size = 2
    action_size = 8
    feature_size = 28
    frame_skip = 5
    goal_radius = 0.45
    stock_env: str | None = "AntMaze_UMaze-v5"
    step_seconds = 0.05
    velocity = slice(13, 15)

    def model(self) -> mujoco.MjSpec:
        return mujoco.MjSpec.from_file(str(files("gymnasium") / "envs/mujoco/assets/ant.xml"))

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


class OGBenchAnt(Ant):
    """The same body with weaker motors, softer contacts and a step twice as long."""

    stock_observation_sizes = (27,)
    goal_radius = 0.5
    stock_env = None
    reset_noise = 0.1
    step_seconds = 0.1

    def model(self) -> mujoco.MjSpec:
        spec = super().model()
        spec.option.timestep = 0.02
        for motor in spec.actuators:
            motor.gear[0] = 30
        for geom in (spec.default.geom, *spec.geoms):  # the walls take the default
            geom.solimp[:3] = 0.8, 0.8, 0.01
        return spec


class Body(Robot):
    """A robot of which only the sizes are known. Its frame is the world's, and it cannot fall."""

    def __init__(self, config: BodyConfig) -> None:
        self._mjcf = config.mjcf
        self.frame_skip, self.goal_radius = config.frame_skip, config.goal_radius
        self.scale, self.wall_height = config.cell_size / CELL_SIZE, config.cell_size / 2
        self.observation_size, self.goal_size, self.action_size = config.sizes or self._measure()
        self.stock_observation_sizes = (self.observation_size,)
        self.feature_size = self.observation_size + self.goal_size

    def _measure(self) -> tuple[int, int, int]:
        model = self.model().compile()
        return model.nq - self.observed_from + model.nv, 2, model.nu

    def model(self) -> mujoco.MjSpec:
        if self._mjcf is None:
            raise InputError("this robot is known from data alone: env.robot has no mjcf to run")
        try:
            spec = mujoco.MjSpec.from_file(str(Path(self._mjcf).expanduser()))
            model = spec.compile()
        except ValueError as error:
            raise InputError(f"{self._mjcf}: {error}") from None
        kinds, joint = model.jnt_type[:2].tolist(), mujoco.mjtJoint
        slides = kinds == [int(joint.mjJNT_SLIDE)] * 2 and model.jnt_axis[:2, :2].trace() == 2
        if not (slides or kinds[:1] == [int(joint.mjJNT_FREE)]):
            raise InputError(
                f"{self._mjcf}: the first joint must be free, or the first two slide along x and y"
            )
        if slides and model.body_pos[model.jnt_bodyid[0], :2].any():
            raise InputError(f"{self._mjcf}: the sliding body's pos must have x = y = 0")
        if not model.nu or (model.actuator_ctrlrange != (-1, 1)).any():
            raise InputError(f'{self._mjcf}: it needs actuators, each with ctrlrange="-1 1"')
        return spec

    def has_fallen(self, observation: Tensor) -> Tensor:
        return torch.zeros_like(observation[..., :1], dtype=torch.bool)

    def to_body_frame(
        self, observation: Tensor, offset: Tensor, symmetric: bool = True
    ) -> tuple[Tensor, Tensor]:
        features = torch.cat([observation, F.normalize(offset, dim=-1)], dim=-1)
        return features, torch.zeros_like(offset[..., :1], dtype=torch.long)

    def from_body_frame(self, action: Tensor, symmetry: Tensor) -> Tensor:
        return action


class Point(Body):
    """The ball of Gymnasium-Robotics' `PointMaze`. An observation is its position and velocity."""

    stock_env = "PointMaze_UMaze-v3"
    observed_from = 0
    speed_limit = 5.0
    step_seconds = 0.01
    velocity = slice(2, 4)

    def __init__(self) -> None:
        super().__init__(BodyConfig(sizes=(4, 2, 2), cell_size=1.0))
        self.wall_height, self.feature_size = 0.4, 4

    def model(self) -> mujoco.MjSpec:
        # Found without importing the package, which prints a notice about other environments.
        package = distribution("gymnasium-robotics")
        path = package.locate_file("gymnasium_robotics/envs/assets/point/point.xml")
        return mujoco.MjSpec.from_file(str(path))

    def to_body_frame(
        self, observation: Tensor, offset: Tensor, symmetric: bool = True
    ) -> tuple[Tensor, Tensor]:
        return super().to_body_frame(observation[..., self.velocity], offset)


ROBOTS: dict[str, Robot] = {"ant": Ant(), "ogbench-ant": OGBenchAnt(), "point": Point()}


def robot_of(env: EnvConfig) -> Robot:
    return ROBOTS[env.robot] if isinstance(env.robot, str) else Body(env.robot)
