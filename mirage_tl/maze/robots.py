"""The built-in robots, and one from an MJCF file. MuJoCo is imported only to simulate them."""

import math
from functools import cache
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs

if TYPE_CHECKING:
    import mujoco


def _read(path: Any) -> mujoco.MjSpec:
    from mirage_tl.envs.mjcf import read_mjcf

    return read_mjcf(path)


class MJCFRobot(Robot):
    """A robot of which nothing is known but its model."""

    mjcf: str = ""
    """A MuJoCo model, whose `qpos` starts with x and y, and whose actuators have a `ctrlrange`."""

    copy: Path | None  # a run's own, which is read in the original's place

    def __post_init__(self) -> None:
        super().__post_init__()
        self.copy = None

    def model(self) -> mujoco.MjSpec:
        return self.file_model()

    def file_model(self) -> mujoco.MjSpec:
        """The model as it is in the file, whatever a subclass's `model` makes of it."""
        return _read(self.copy or self.mjcf)

    def contents(self) -> Any:
        """None of its own: the task hashes the model with all that it includes."""

    def __str__(self) -> str:
        return self.mjcf


class Ant(Robot):
    """Gymnasium's ant, as `AntMaze-v5` uses it.

    An observation holds the height, the quaternion wxyz, (hip, ankle) angles for legs 1 to 4, the
    linear velocity in the world frame, the angular velocity in the body frame and the joints'
    velocities. The legs go anticlockwise from the front left, so a quarter turn maps the ant onto
    itself. Features are given in whichever of those four frames has the offset most nearly ahead:
    one gait then serves every direction.
    """

    frame_skip = 5

    specs = Specs(observation=(27,), goal=(2,), action=8)
    bears_euler = True
    contact_bodies = 13
    reference_env: ClassVar[str | None] = "AntMaze_UMaze-v5"
    step_seconds = 0.05
    velocity = slice(13, 15)

    def model(self) -> mujoco.MjSpec:
        return _read(files("gymnasium") / "envs/mujoco/assets/ant.xml")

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

    goal_radius = 0.5

    reference_env = None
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


class Point(Robot):
    """The ball of Gymnasium-Robotics' `PointMaze`. An observation is its position and velocity."""

    cell_size = 1.0

    specs = Specs(observation=(4,), goal=(2,), action=2)
    reference_env = "PointMaze_UMaze-v3"
    observed_from = 0
    step_seconds = 0.01
    velocity = slice(2, 4)
    wall_height = 0.4

    def model(self) -> mujoco.MjSpec:
        # Found without importing the package, which prints a notice about other environments.
        package = distribution("gymnasium-robotics")
        return _read(package.locate_file("gymnasium_robotics/envs/assets/point/point.xml"))

    def drive(self, control: Tensor, qpos: Tensor, qvel: Tensor) -> Tensor:
        qvel.clamp_(-5, 5)
        return control

    def to_body_frame(
        self, observation: Tensor, offset: Tensor, symmetric: bool = True
    ) -> tuple[Tensor, Tensor]:
        return super().to_body_frame(observation[..., self.velocity], offset)


class OGBenchPoint(Robot):
    """The ball of OGBench's `pointmaze`. An action displaces it, and it sees only its position."""

    frame_skip = 5
    goal_radius = 1.0

    specs = Specs(observation=(2,), goal=(2,), action=2)
    observed_from = 0
    step_seconds = 0.1
    stride: ClassVar[float] = 0.2  # metres, for an action of 1

    def model(self) -> mujoco.MjSpec:
        import mujoco

        return mujoco.MjSpec.from_string("""
            <mujoco>
              <option timestep="0.02" integrator="RK4"/>
              <default><geom conaffinity="0" friction="1 0.5 0.5" density="100"/></default>
              <worldbody>
                <light directional="true" pos="0 0 1.3"/>
                <geom type="plane" size="100 100 0.2" conaffinity="1"/>
                <body>
                  <geom size="0.7" pos="0 0 0.7" rgba="0.7 0.5 0.3 1"/>
                  <joint name="x" type="slide" axis="1 0 0"/>
                  <joint name="y" type="slide" axis="0 1 0"/>
                </body>
              </worldbody>
              <actuator>
                <motor joint="x" ctrlrange="-1 1"/>
                <motor joint="y" ctrlrange="-1 1"/>
              </actuator>
            </mujoco>""")

    def drive(self, control: Tensor, qpos: Tensor, qvel: Tensor) -> Tensor:
        qpos += self.stride * control.clamp(-1, 1)
        qvel.zero_()
        return torch.zeros_like(control)  # the physics only pushes it out of walls

    def observe(self, qpos: Tensor, qvel: Tensor) -> Tensor:
        return qpos.clone()

    def split_state(self, state: Any) -> dict[str, Any]:
        return {"observation": state, "achieved_goal": state[..., :2]}

    def to_body_frame(
        self, observation: Tensor, offset: Tensor, symmetric: bool = True
    ) -> tuple[Tensor, Tensor]:
        return super().to_body_frame(observation[..., :0], offset)


ROBOTS: dict[str, type[Robot]] = {
    "ant": Ant,
    "ogbench-ant": OGBenchAnt,
    "point": Point,
    "ogbench-point": OGBenchPoint,
}
