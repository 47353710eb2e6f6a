"""A robot in a maze, as a task."""

import hashlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field
from tensordict import TensorDict

from mirage_tl.data.datasets import guess_cell_size, visits
from mirage_tl.envs.base import GoalEnv
from mirage_tl.envs.robots import CELL_SIZE, Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError
from mirage_tl.files import digest, replacing
from mirage_tl.maze.given import check_maze, check_robot, has_widths_of, recognise_robot
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.layouts import LAYOUTS, WALL, parse_layout, read_layout, rows_of
from mirage_tl.maze.robots import ROBOTS, MJCFRobot
from mirage_tl.parts.values import AUTO, Auto, Count, Positive

ROBOT_COPY = "robot.mjz"
_SQUARES, _SQUARES_COVERED = 4, 12  # across a cell, and how many of its 16 a robot gets to


def _name_or_rows(maze: Any) -> Any:
    """A file is read here, so that a run folder holds the rows and does not need the file."""
    if not isinstance(maze, str | Path):
        return maze if maze is None else Maze(rows_of(maze)).rows
    if isinstance(maze, str) and maze.lstrip().startswith(WALL * 2):
        return Maze(parse_layout(maze)).rows
    if maze in LAYOUTS or not (path := Path(maze).expanduser()).is_file():
        Maze.of(str(maze))
        return maze
    try:
        return Maze(read_layout(path)).rows
    except InputError as error:
        raise InputError(f"{maze}: {error}") from None


class MazeTask(Task):
    """One random goal after another, with the rules of Gymnasium-Robotics' continuing ant maze."""

    maze: Annotated[str | tuple[str, ...] | None, BeforeValidator(_name_or_rows)] = "umaze"
    """A maze's name or file, or its rows. With null, a run has only its data."""
    robot: Literal["auto", "ant", "ogbench-ant", "point", "ogbench-point"] | Robot = AUTO
    """The body. `auto` is the ant, a benchmark's own in its mazes, or with no maze the data's."""
    wall_thickness: Auto[Annotated[Positive, Field(ge=0.1)]] = AUTO
    """In metres, or a whole cell. Thinner walls run through their cells' centres."""
    backend: Literal["mujoco", "warp"] | None = None
    """The simulator. By default Warp on a GPU, and C MuJoCo on a CPU."""
    max_contacts: Count = 48
    """Warp's room for contacts, in each environment."""
    max_constraints: Count = 160
    """Warp's room for constraint rows, in each environment."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.maze is not None:
            self.resolve({"robot": LAYOUTS[self.maze].robot if self.maze in LAYOUTS else "ant"})
            self.resolve({"wall_thickness": (cell := self._robot.cell_size)})
            if self.wall_thickness > cell:
                raise InputError(f"wall_thickness is more than a cell, which is {cell} m")

    @cached_property
    def _robot(self) -> Robot:
        if isinstance(self.robot, Robot):
            return self.robot
        if self.robot != AUTO:
            return ROBOTS[self.robot]()
        return ROBOTS.get(self.specs.robot or "", Robot)(cell_size=CELL_SIZE * self.specs.scale)

    def make_robot(self) -> Robot:
        self._robot.specs = self.specs
        return self._robot

    @property
    def layout(self) -> Maze | None:
        """The true walls. Only the simulator, scoring, pictures and baselines may read them."""
        if self.maze is None:
            return None
        return Maze.of(self.maze, self._robot.cell_size, self.wall_thickness)

    @cached_property
    def specs(self) -> Specs:
        if self.robot == AUTO:
            raise InputError("env.maze is null, so the run needs --data, or else --maze")
        if self.layout and not isinstance(self.robot, str):
            from mirage_tl.maze.scene import build_model

            build_model(self._robot, self.layout)
        cells = int((~self.layout.walls).sum()) if self.layout else 0
        return self._robot.specs.changed(scale=self._robot.scale, cells=cells)

    def make_env(
        self,
        num_envs: int,
        device: torch.device | str,
        seed: int | None = None,
        stagger: bool = False,
        contact_forces: bool = False,
        apart: float | None = None,
    ) -> GoalEnv:
        """A `MazeEnv`, which explains the options."""
        from mirage_tl.maze.env import MazeEnv  # only now is a simulator imported

        if self.layout is None:
            raise InputError("env.maze is null, so no agent can be trained or scored: give --maze")
        rules = seed, stagger, contact_forces, apart, self.episode_steps
        physics = self.backend, (self.max_contacts, self.max_constraints)
        return MazeEnv(self.make_robot(), self.layout, num_envs, device, *rules, *physics)

    def adopt(self, data: TensorDict, source: str) -> tuple[TensorDict, Specs]:
        if self.robot == AUTO:
            self.specs = self._specs_of(data)
        robot = self.make_robot()
        flat = (robot.observed_from + robot.observation_size,)
        if self.has_env and "achieved_goal" not in data and data["observation"].shape[1:] == flat:
            with suppress(InputError):  # a robot that sees other values has no known columns
                data.update(robot.split_state(data["observation"]))
        check_robot(source, data, robot)
        if has_widths_of(robot, data):
            data["observation"] = data["observation"][:, : robot.observation_size]
        data, specs = super().adopt(data, source)
        if self.layout:
            check_maze(source, data, self.layout)
        elif specs.has_position:
            squares = visits(data["achieved_goal"], robot.cell_size / _SQUARES)[1]
            specs = specs.changed(cells=len(squares) / _SQUARES_COVERED)
        return data, specs

    @property
    def has_env(self) -> bool:
        return self.maze is not None

    def _specs_of(self, data: TensorDict) -> Specs:
        cell = guess_cell_size(data) if "achieved_goal" in data else 0
        specs = Specs.of(data, scale=cell / CELL_SIZE or 1.0, robot=recognise_robot(data))
        if specs.robot is None:
            return specs
        known = ROBOTS[specs.robot]().specs  # the data may have contact forces, or no actions
        return specs.changed(observation=known.observation, action=known.action)

    def _archive(self) -> bytes:
        """The robot's model as MuJoCo read it, with its includes and assets."""
        from mirage_tl.envs.mjcf import packed

        if not isinstance(robot := self._robot, MJCFRobot):
            return packed(robot.model())
        return robot.copy.read_bytes() if robot.copy else packed(robot.file_model())

    def contents(self) -> Any:
        if isinstance(self.robot, str) or self.maze is None:
            return None
        from mirage_tl.envs.mjcf import unpacked

        files = [hashlib.sha256(each).hexdigest() for each in unpacked(self._archive()).values()]
        return digest([files, self.robot.contents()])

    def imports(self) -> list[str]:
        robot = self.robot
        return [robot.mjcf] if isinstance(robot, MJCFRobot) and not robot.copy else []

    def save_copies(self, folder: Path) -> None:
        if isinstance(self.robot, MJCFRobot):
            with replacing(folder / ROBOT_COPY) as file:
                file.write(self._archive())

    def use_copies(self, folder: Path, always: bool) -> None:
        robot, copy = self.robot, folder / ROBOT_COPY
        is_kept = copy.is_file() and not copy.is_symlink()
        if isinstance(robot, MJCFRobot) and is_kept:
            robot.copy = copy if always or not Path(robot.mjcf).expanduser().exists() else None
