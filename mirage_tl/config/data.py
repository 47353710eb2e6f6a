"""The settings of the environment, and of the data that comes from it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mirage_tl.envs.layouts import LAYOUTS, OGBENCH, read_layout, rows_of
from mirage_tl.envs.maze import CELL_SIZE, Maze
from mirage_tl.errors import InputError, suggestion
from mirage_tl.settings import Count, Fraction, Positive, Section, Weight, Whole, validated

RobotName = Literal["ant", "ogbench-ant", "point"]
Backend = Literal["mujoco", "warp"]

_CELL_SIZES = {"ant": CELL_SIZE, "ogbench-ant": CELL_SIZE, "point": 1.0}
MAX_WORLDS = 2**17
MAX_STATES = 20_000_000  # they are held in memory, with their latents
Worlds = Annotated[Count, Field(le=MAX_WORLDS)]


class BodyConfig(Section):
    mjcf: str | None = None
    """A MuJoCo model, with its floor. Its `qpos` starts with x and y. Its controls span ±1."""
    gymnasium: str | None = None
    """Or the id of a goal environment, which brings its own maze and rules."""
    frame_skip: Count = 1
    """The model's steps for each action."""
    goal_radius: Positive = 0.45
    """A goal is reached within this distance."""
    cell_size: Positive = CELL_SIZE
    """Of the maze, and so the scale of every default length: about a corridor's width."""
    sizes: tuple[Count, Count, Count] | None = None
    """The widths of the observation, goal and action. A run measures them when it starts."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.mjcf and self.gymnasium:
            raise ValueError("a robot has an mjcf file or a gymnasium id, not both")
        if not (self.mjcf or self.gymnasium or self.sizes):
            raise ValueError("a robot of your own needs an mjcf file or a gymnasium id")
        return self


class EnvConfig(Section):
    maze: str | tuple[str, ...] | None = "umaze"
    """A maze's name or file, or its rows. Data alone and a `gymnasium` robot have none."""
    wall_thickness: Annotated[Positive, Field(ge=0.1)] = CELL_SIZE
    """In metres, and by default a whole cell. Thinner walls run through their cells' centres."""
    robot: RobotName | BodyConfig = "ant"
    """The body that walks it. OGBench's mazes have OGBench's ant by default."""
    episode_steps: Count = 1000
    """The time limit."""
    backend: Backend | None = None
    """The simulator. By default Warp on a GPU, and C MuJoCo on a CPU."""
    max_contacts: Count = 48
    """Warp's room for contacts, per world."""
    max_constraints: Count = 160
    """Warp's room for constraint rows, per world."""

    @property
    def cell_size(self) -> float:
        return _CELL_SIZES[self.robot] if isinstance(self.robot, str) else self.robot.cell_size

    @property
    def scale(self) -> float:
        """What the default lengths are multiplied by."""
        return self.cell_size / CELL_SIZE

    @property
    def gymnasium_id(self) -> str | None:
        return None if isinstance(self.robot, str) else self.robot.gymnasium

    @property
    def layout(self) -> Maze:
        if self.maze is None:
            raise InputError("env.maze is null, so the maze's layout is not known")
        return Maze.of(self.maze, self.cell_size, self.wall_thickness)

    @field_validator("maze", mode="before")
    @classmethod
    def _is_a_maze(cls, maze: Any) -> Any:
        """A file is read here, so that a run folder holds the rows and does not need the file."""
        if not isinstance(maze, str | Path):
            return maze if maze is None else Maze(rows_of(maze)).rows
        if maze in LAYOUTS or not (path := Path(maze).expanduser()).is_file():
            Maze.of(str(maze))
            return maze
        try:
            return Maze(read_layout(path)).rows
        except InputError as error:
            raise InputError(f"{maze}: {error}") from None

    @field_validator("robot", mode="before")
    @classmethod
    def _is_a_robot(cls, robot: Any) -> Any:
        """So that an error speaks of a name or of a body's settings, not of both."""
        if isinstance(robot, str) and robot not in _CELL_SIZES:
            raise ValueError(f"unknown robot {robot}: {suggestion(robot, _CELL_SIZES)}")
        return robot if isinstance(robot, str) else validated(BodyConfig, robot)

    @model_validator(mode="after")
    def _follows_its_robot(self) -> Self:
        if isinstance(self.maze, str) and self.maze.startswith(OGBENCH):
            self.derive(robot="ogbench-ant")
        if self.gymnasium_id:
            self.maze = None  # it brings its own
        self.derive(wall_thickness=self.cell_size)
        if self.wall_thickness > self.cell_size:
            raise ValueError(f"wall_thickness is more than a cell, which is {self.cell_size} m")
        return self


class ViewConfig(Section):
    size: Annotated[Whole, Field(le=1024)] = 0
    """Above 0, positions and goals reach the encoder only as this many nonlinear features."""
    noise: Weight = 0.3
    """The standard deviation of the noise on each feature. The features' own is 0.71."""
    nuisance: Weight = 1.0
    """How far four random variables, drawn anew at each look, shift the features' phases."""


class CollectConfig(Section):
    num_envs: Worlds = 256
    """Worlds that explore at once. By default at least 20 for each floor cell."""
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
