"""What a learner is told about a problem: shapes, sizes and scales, and never walls or rules."""

import math
from collections.abc import Mapping
from typing import Any, Self

from mirage_tl.parts.values import Count, Positive, Record, Weight

SERIAL_ENVS = 16  # the default number, where environments take turns


class Specs(Record):
    """The shapes of a task's or a dataset's values, and what `auto` settings follow."""

    observation: tuple[Count, ...]
    goal: tuple[Count, ...]
    """The shape of `desired_goal`."""
    action: Count
    """The number of values in an action. Each lies in [-1, 1]."""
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

    def changed(self, **facts: Any) -> Self:
        return self.model_copy(update=facts)
