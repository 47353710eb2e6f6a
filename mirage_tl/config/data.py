"""The settings of the environment, and of the data that comes from it."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from mirage_tl.envs.maze import CELL_SIZE, Maze
from mirage_tl.settings import Count, Fraction, Positive, Section, Weight, Whole

Backend = Literal["mujoco", "warp"]

MAX_WORLDS = 2**17
MAX_STATES = 20_000_000  # they are held in memory, with their latents
Worlds = Annotated[Count, Field(le=MAX_WORLDS)]


class EnvConfig(Section):
    maze: str | tuple[str, ...] = "umaze"
    """A maze's name, or its rows of `#` and `.`."""
    wall_thickness: Annotated[Positive, Field(ge=0.1, le=CELL_SIZE)] = CELL_SIZE
    """In metres. Thinner walls run through the centres of their cells."""
    robot: Literal["ant"] = "ant"
    """The body that walks it."""
    episode_steps: Count = 1000
    """The time limit."""
    backend: Backend | None = None
    """The simulator. By default Warp on a GPU, and C MuJoCo on a CPU."""
    max_contacts: Count = 48
    """Warp's room for contacts, per world."""
    max_constraints: Count = 160
    """Warp's room for constraint rows, per world."""

    @field_validator("maze")
    @classmethod
    def _is_a_maze(cls, maze: str | tuple[str, ...]) -> str | tuple[str, ...]:
        Maze.of(maze)
        return maze


class ViewConfig(Section):
    size: Annotated[Whole, Field(le=1024)] = 0
    """Above 0, positions and goals reach the encoder only as this many nonlinear features."""
    noise: Weight = 0.3
    """The standard deviation of the noise on each feature. The features' own is 0.71."""
    nuisance: Weight = 1.0
    """How far four random variables, drawn anew at each look, shift the features' phases."""


class CollectConfig(Section):
    num_envs: Worlds = 256
    """Worlds that explore at once."""
    steps: Count = 400
    """Steps of each world. An episode ends at a fall or at the time limit."""
    noise: Weight = 0.15
    """The standard deviation of the noise on the explorer's actions."""


class DamageConfig(Section):
    kind: Literal["none", "bands", "one_way", "random"] = "none"
    """What is taken out of the data: bands across corridors, one direction, or random stretches."""
    bands: Count = 3
    """How many corridors are cut. The seed chooses them."""
    width: Annotated[Positive, Field(ge=0.5)] = 2.0
    """Of each band, in metres: too wide for one step to jump. A wall is 4 m thick."""
    share: Annotated[Fraction, Field(lt=1)] = 0.9
    """Of the data that random damage removes."""
