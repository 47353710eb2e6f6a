"""The description of a robot. `mirage_tl.maze.robots` has the built-in ones."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.parts.base import Part
from mirage_tl.parts.values import Count, Positive

if TYPE_CHECKING:
    import mujoco

CELL_SIZE = 4.0  # metres, for the ants. The default lengths suit this size.
_FAR = 3.0  # metres: all subgoals beyond this look alike


def capped_distance(offset: Tensor) -> Tensor:
    """[..., 1]: the length of [..., goal] offsets, as a policy sees it."""
    return torch.linalg.vector_norm(offset, dim=-1, keepdim=True).clamp(max=_FAR)


class Robot(Part):
    """All that is particular to a body. To walk a maze, a subclass needs only `model`.

    By default it sees its `qpos` after x and y, and its `qvel`. Its frame has the world's axes, it
    has no symmetry, and it never counts as fallen.
    """

    frame_skip: Count = 1
    """Steps of the physics for each action."""
    goal_radius: Positive = 0.45
    """In a maze, a goal is reached within this distance."""
    cell_size: Positive = CELL_SIZE
    """About a corridor's width: the size of a maze's cells, and the scale of default lengths."""

    observed_from: ClassVar[int] = 2  # the values of `qpos` that an observation leaves out
    contact_bodies: ClassVar[int] = 0  # those after the world body whose forces can be observed
    reset_noise: ClassVar[float] = 0.0  # uniform on `qpos`, and Gaussian on `qvel`
    bears_euler: ClassVar[bool] = False  # whether training may swap its integrator for Euler's
    step_seconds: ClassVar[float | None] = None
    velocity: ClassVar[Any] = slice(0)  # of the position, within an observation
    reference_env: ClassVar[str | None] = None  # the Gymnasium-Robotics id with this body

    def model(self) -> mujoco.MjSpec:
        """The body, with no walls. Its `qpos` starts with x and y."""
        raise InputError("this robot is known from data alone: env.robot has no model to run")

    def drive(self, control: Tensor, qpos: Tensor, qvel: Tensor) -> Tensor:
        """The actuators' [envs, nu] controls. It may first change the state, in place."""
        return control

    def observe(self, qpos: Tensor, qvel: Tensor) -> Tensor:
        """[..., observation], from [..., nq] and [..., nv] values."""
        return torch.cat([qpos[..., self.observed_from :], qvel], dim=-1)

    def split_state(self, state: Any) -> dict[str, Any]:
        """The `observation` and `achieved_goal` in a flat [..., nq + nv] state."""
        if type(self).model is Robot.model or type(self).observe is not Robot.observe:
            raise InputError("this robot's position has no known columns: give the goal dictionary")
        return {"observation": state[..., self.observed_from :], "achieved_goal": state[..., :2]}

    def has_fallen(self, observation: Tensor) -> Tensor:
        """[..., 1] flags."""
        batch = observation.shape[: -len(self.specs.observation)]
        return observation.new_zeros(*batch, 1, dtype=torch.bool)

    def to_body_frame(
        self, observation: Tensor, offset: Tensor, symmetric: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The state and the direction of a world-frame offset, as the body sees them.

        Returns the [..., width] features, and the index, [..., 1], of the symmetry of the body
        that was applied to them. That is 0, the identity, unless `symmetric`.
        """
        features = torch.cat([observation, F.normalize(offset, dim=-1)], dim=-1)
        return features, torch.zeros_like(offset[..., :1], dtype=torch.long)

    def from_body_frame(self, action: Tensor, symmetry: Tensor) -> Tensor:
        """The motor command for an action that was chosen from features under `symmetry`."""
        return action

    def action_in_body_frame(self, command: Tensor, symmetry: Tensor) -> Tensor:
        """The inverse of `from_body_frame`, which only reorders values and changes their signs."""
        slots = torch.arange(1, self.action_size + 1).to(command).expand_as(command)
        moved = self.from_body_frame(slots, symmetry)
        return torch.empty_like(command).scatter(-1, moved.abs().long() - 1, command * moved.sign())

    def body_state(
        self, observation: Tensor, offset: Tensor, symmetric: bool = True
    ) -> tuple[Tensor, Tensor]:
        """As `to_body_frame`, with the offset's length as one more feature."""
        observation = observation[..., : self.observation_size].float()
        features, symmetry = self.to_body_frame(observation, offset, symmetric)
        return torch.cat([features, capped_distance(offset / self.scale)], dim=-1), symmetry

    def __str__(self) -> str:
        return type(self).__name__

    @cached_property
    def specs(self) -> Specs:
        """Measured from the model. A stored run sets them, so that it loads without the model."""
        model = self.model().compile()
        observation = self.observe(torch.zeros(model.nq), torch.zeros(model.nv))
        specs = Specs(observation=observation.shape, goal=(2,), action=model.nu)
        return specs.with_action_range(*model.actuator_ctrlrange.T)

    @property
    def observation_size(self) -> int:
        return self.specs.observation[-1]

    @property
    def goal_size(self) -> int:
        return self.specs.goal[-1]

    @property
    def action_size(self) -> int:
        return self.specs.action

    @property
    def contact_size(self) -> int:
        return 6 * self.contact_bodies

    @property
    def body_state_size(self) -> int:
        observation, offset = torch.ones(self.observation_size), torch.ones(self.goal_size)
        return len(self.body_state(observation, offset)[0])

    @property
    def scale(self) -> float:
        return self.cell_size / CELL_SIZE

    @property
    def wall_height(self) -> float:
        return self.cell_size / 2
