"""What a learner is told about a problem: shapes, sizes and scales, and never walls or rules."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mirage_tl.errors import InputError
from mirage_tl.parts.values import Count, Positive, Record, Weight

SERIAL_ENVS = 16  # the default number, where environments take turns


class Specs(Record):
    """The shapes of a task's or a dataset's values, and what `auto` settings follow."""

    observation: tuple[Count, ...]
    goal: tuple[Count, ...]
    """The shape of `desired_goal`."""
    action: Count
    """The number of values in an action. To a learner, each lies in [-1, 1]."""
    action_range: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The lowest and the highest action in the environment's own units, unless those are ±1."""
    episode_steps: Count | None = None
    """The environment's own time limit, if it has one."""
    dtype: str = "float32"
    """Of an observation, as torch names it."""
    has_position: bool = True
    """Whether a state has an `achieved_goal`, its place in goal space. If not, a goal is a whole
    observation."""
    scale: Positive = 1.0
    """Default lengths are multiplied by this. It is 1 where corridors are 4 m wide."""
    cells: Weight = 0.0
    """The area, in squares of a corridor's width, if it is known. Default budgets follow it."""
    serial: bool = False
    """Whether the environments take turns, so that a large batch of them gains nothing."""
    states: Count | None = None
    """How many there are in the data, if that was given."""
    has_actions: bool = True
    """Whether the data holds any."""
    recorded_elsewhere: bool = False
    """Whether the data is from another program, and so may cover its space unevenly."""
    robot: str | None = None
    """The built-in robot that the data was recognised as."""

    @classmethod
    def of(cls, values: Mapping[str, Any], **facts: Any) -> Self:
        """From trajectories, or from an environment's specs: anything with one batch dimension."""
        observation, has_position = values["observation"], "achieved_goal" in values
        goal = next(
            values[k] for k in ("desired_goal", "achieved_goal", "observation") if k in values
        )
        shapes = {
            "observation": observation.shape[1:],
            "goal": goal.shape[1:],
            "action": values["action"].shape[-1] if "action" in values else 1,
            "dtype": str(observation.dtype).removeprefix("torch."),
        }
        return cls.model_validate(shapes | {"has_position": has_position} | facts)

    @property
    def state(self) -> tuple[int, ...]:
        """The shape of an encoder's input: the observation, followed by any position."""
        if self.has_position:
            return (math.prod(self.observation) + self.goal[0],)
        return self.observation

    def with_action_range(self, low: ArrayLike, high: ArrayLike) -> Self:
        """These specs, for an environment whose actions lie between [action] or scalar bounds."""
        bounds = np.array([np.broadcast_to(each, self.action) for each in (low, high)], float)
        if not np.isfinite(bounds).all():
            raise InputError(f"actions need finite bounds, not {bounds[0]} to {bounds[1]}")
        is_unit = (bounds.T == (-1, 1)).all()
        return self.changed(action_range=None if is_unit else tuple(map(tuple, bounds.tolist())))

    def to_native(self, action: np.ndarray) -> np.ndarray:
        """[..., action] values in [-1, 1], in the environment's own units."""
        if self.action_range is None:
            return action
        low, high = np.array(self.action_range, action.dtype)
        return (low + (action + 1) / 2 * (high - low)).clip(low, high)

    def changed(self, **facts: Any) -> Self:
        return self.model_copy(update=facts)
