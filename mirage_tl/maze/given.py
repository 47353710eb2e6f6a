"""Given data in a maze: recognising its robot, and checking that it is this maze's."""

from tensordict import TensorDict

from mirage_tl.envs.robots import Robot
from mirage_tl.errors import InputError
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.layouts import LAYOUTS
from mirage_tl.maze.robots import ROBOTS, OGBenchPoint

_SAMPLE = 20_000  # rows that a check looks at
_STRAY = 0.01  # the share of rows that may lie in a wall: an ant can be pushed into one


def has_widths_of(robot: Robot, data: TensorDict) -> bool:
    """Whether the data's shapes are the robot's, with or without its contact forces."""
    size = robot.observation_size
    return (
        data["observation"].shape[1:] in ((size,), (size + robot.contact_size,))
        and "achieved_goal" in data
        and data["achieved_goal"].shape[1] == robot.goal_size
        and ("action" not in data or data["action"].shape[1] == robot.action_size)
    )


def _step_seconds(robot: Robot, data: TensorDict) -> float | None:
    """How long a step takes, if the velocities explain the motion. The two ants differ in this."""
    rows = (data["episode"].diff() == 0).nonzero()[:: 1 + len(data) // _SAMPLE, 0]
    moved = (data["achieved_goal"][rows + 1] - data["achieved_goal"][rows]).flatten()
    velocity = (data["observation"][rows] + data["observation"][rows + 1])[:, robot.velocity] / 2
    aligned = 0.9 * moved.norm() * velocity.norm()
    if not velocity.numel() or (moved * velocity.flatten()).sum() <= aligned:
        return None
    return float(moved.norm() / velocity.norm())


def _keeps_time_with(robot: Robot, data: TensorDict) -> bool:
    seconds = _step_seconds(robot, data)
    return not (seconds and robot.step_seconds) or 0.7 < seconds / robot.step_seconds < 1.4


def _strides_as(robot: Robot, data: TensorDict) -> bool:
    """Two values and two actions could be anything: OGBench's point is known by how it moves."""
    if not isinstance(robot, OGBenchPoint):
        return True
    if "action" not in data:
        return False
    asked = robot.stride * data["action"][:-1]
    slip = data["achieved_goal"].diff(dim=0) - asked
    is_exact = slip.norm(dim=-1) < asked.norm(dim=-1) / 1000
    return bool(is_exact.float().mean() > 0.1)  # in the other steps, a wall may be in the way


def recognise_robot(data: TensorDict) -> str | None:
    """The name of the built-in robot that the data is from, if any."""
    for name, kind in ROBOTS.items():
        if all(test(kind(), data) for test in (has_widths_of, _keeps_time_with, _strides_as)):
            return name
    return None


def check_robot(source: str, data: TensorDict, robot: Robot) -> None:
    """Refuses data that can be seen to be from another robot."""
    if not has_widths_of(robot, data):
        if theirs := recognise_robot(data):
            raise InputError(f"{source} is from another robot. {_advice(data, theirs)}")
    elif not _keeps_time_with(robot, data):
        theirs = recognise_robot(data)
        raise InputError(
            f"{source} is from another robot: its steps take {_step_seconds(robot, data):.2g} s, "
            f"and this one's take {robot.step_seconds} s"
            + (f". {_advice(data, theirs)}" if theirs else "")
        )


def check_maze(source: str, data: TensorDict, maze: Maze) -> None:
    """Refuses the data as a whole. Nothing that is learned depends on the walls."""
    if (share := _stray_share(data, maze)) > _STRAY:
        names = _mazes_of(data, maze.cell)
        raise InputError(
            f"{source} is from another maze: {share:.0%} of its positions lie in or beyond this "
            "one's walls. "
            + (f"It fits --maze {names[0]}" if names else "Name its maze with --maze")
        )


def _advice(data: TensorDict, robot: str) -> str:
    names = _mazes_of(data, ROBOTS[robot]().cell_size)
    return f"It fits env.robot={robot}" + (f" and --maze {names[0]}" if names else "")


def _mazes_of(data: TensorDict, cell: float) -> list[str]:
    """The built-in mazes that the data fits, from the smallest up."""
    mazes = {name: Maze.of(name, cell) for name in LAYOUTS}
    names = [name for name, maze in mazes.items() if _stray_share(data, maze) <= _STRAY]
    return sorted(names, key=lambda name: mazes[name].floor.sum())


def _stray_share(data: TensorDict, maze: Maze) -> float:
    position = data["achieved_goal"][:: 1 + len(data) // _SAMPLE]
    centres, halves = (position.new_tensor(part) for part in maze.boxes())
    stray = ((position < centres.amin(0)) | (position > centres.amax(0))).any(-1)
    for centre, half in zip(centres, halves, strict=True):
        stray |= ((position - centre).abs() < half).all(-1)
    return float(stray.float().mean())
