"""A run on given data: checking that the data is this run's kind, and fitting the run to it."""

from pathlib import Path

import torch
from tensordict import TensorDict

from mirage_tl.config import BodyConfig, EnvConfig, RunConfig
from mirage_tl.data.damage import damaged
from mirage_tl.data.datasets import evened, guess_cell_size, is_our_own, load_dataset, visits
from mirage_tl.envs.robots import ROBOTS, Robot, robot_of
from mirage_tl.errors import InputError
from mirage_tl.runs import Run
from mirage_tl.settings import validated

_SAMPLE = 20_000  # rows that a check looks at
_STRAY = 0.01  # the share of rows that may lie in a wall: an ant can be pushed into one
_SQUARES, _SQUARES_COVERED = 4, 12  # across a cell, and how many of its 16 a robot gets to
_ROWS_PER_NODE = 8


def given_data(run: Run) -> tuple[RunConfig, TensorDict]:
    """The trajectories that `data` names, as the run keeps them, and the config fitted to them."""
    config, source = run.config.model_copy(deep=True), str(run.config.data)
    # A run that has its copy goes on without the original.
    kept = _has_its_copy(run) and not Path(source).expanduser().exists()
    data = load_dataset(run.folder if kept else source)
    if config.env.maze is None and "robot" not in config.env.model_fields_set:
        robot = Run.open(run.folder).config.env.robot if kept else _guess_robot(data)
        config.env = validated(
            EnvConfig, config.env.model_dump(exclude_unset=True) | {"robot": robot}
        )
    if not kept:
        if is_our_own(source):
            _check_settings(source, config.env)
        data = _for_robot(source, data, config.env)
        _check_maze(source, data, config.env)
        data = data if is_our_own(source) else evened(data, config.env.cell_size)
        data = damaged(data, config.damage, config.env, run.seed_for("damage"))
    config.graph.derive(
        even=Run.open(run.folder).config.graph.even if kept else not is_our_own(source)
    )
    _fit(source, config, data)
    return config, data


def _has_its_copy(run: Run) -> bool:
    """The folder's trajectories may instead be those of a config that this one replaces."""
    if not run.has("trajectories"):
        return False
    ours, theirs = run.config, Run.open(run.folder).config
    given = {"maze", *ours.env.model_fields_set}  # the robot may have been guessed from the data
    wanted, stored = (
        (each.data, each.seed, each.damage.model_dump(), each.env.model_dump(include=given))
        for each in (ours, theirs)
    )
    return wanted == stored


def _fit(source: str, config: RunConfig, data: TensorDict) -> None:
    if config.env.maze is None:
        squares = visits(data["achieved_goal"], config.env.cell_size / _SQUARES)[1]
        config.fit_to(config.env, len(squares) / _SQUARES_COVERED)
    config.graph.derive(nodes=max(2, min(config.graph.nodes, len(data) // _ROWS_PER_NODE)))
    if config.graph.nodes > len(data):
        raise InputError(f"graph.nodes is more than the {len(data)} states in {source}")
    if data["action"].any():
        return
    config.encoder.derive(forward_weight=0.0, inverse_weight=0.0)
    config.imagination.derive(forward=False)
    needs = {"the forward model": config.uses("forward"), "offline learning": config.policy.offline}
    if unserved := [name for name, needed in needs.items() if needed]:
        raise InputError(f"{source} has no actions, so it cannot serve {' or '.join(unserved)}")


def _has_widths_of(robot: Robot, data: TensorDict) -> bool:
    return (
        data["observation"].shape[1] in robot.stock_observation_sizes
        and data["achieved_goal"].shape[1] == robot.goal_size
        and ("action" not in data or data["action"].shape[1] == robot.action_size)
    )


def _step_seconds(robot: Robot, data: TensorDict) -> float | None:
    """How long a step takes, if the velocities explain the motion. The two ants differ in this."""
    rows = (data["episode"].diff() == 0).nonzero()[:: 1 + len(data) // _SAMPLE, 0]
    moved = (data["achieved_goal"][rows + 1] - data["achieved_goal"][rows]).flatten()
    velocity = (data["observation"][rows] + data["observation"][rows + 1])[:, robot.velocity] / 2
    if not velocity.numel() or not torch.cosine_similarity(moved, velocity.flatten(), dim=0) > 0.9:
        return None
    return float(moved.norm() / velocity.norm())


def _keeps_time_with(robot: Robot, data: TensorDict) -> bool:
    seconds = _step_seconds(robot, data)
    return not (seconds and robot.step_seconds) or 0.7 < seconds / robot.step_seconds < 1.4


def _guess_robot(data: TensorDict) -> str | BodyConfig:
    for name, robot in ROBOTS.items():
        if _has_widths_of(robot, data) and _keeps_time_with(robot, data):
            return name
    widths = data["observation"].shape[1], data["achieved_goal"].shape[1]
    actions = data["action"].shape[1] if "action" in data else 1
    return BodyConfig(sizes=(*widths, actions), cell_size=guess_cell_size(data) or 1.0)


def _for_robot(source: str, data: TensorDict, env: EnvConfig) -> TensorDict:
    """The data without any contact forces, and with actions of zeros if it has none."""
    robot, name = robot_of(env), env.robot if isinstance(env.robot, str) else "robot"
    if not _has_widths_of(robot, data):
        widths = (f"{key} {data[key].shape[1]}" for key in data.exclude("episode").keys())  # noqa: SIM118
        raise InputError(
            f"{source} has the widths {', '.join(widths)}, but this run's {name} has observation "
            f"{robot.observation_size}, achieved_goal {robot.goal_size}, action {robot.action_size}"
        )
    if not _keeps_time_with(robot, data):
        theirs = _guess_robot(data)
        raise InputError(
            f"{source} is from another robot: its steps take {_step_seconds(robot, data):.2g} s, "
            f"and the {name}'s take {robot.step_seconds} s"
            + (f". It fits env.robot={theirs}" if isinstance(theirs, str) else "")
        )
    data["observation"] = data["observation"][:, : robot.observation_size]
    data.setdefault("action", torch.zeros(()).expand(len(data), robot.action_size))
    return data


def _check_settings(source: str, ours: EnvConfig) -> None:
    theirs = validated(EnvConfig, Run.open_data(source).load("trajectories").settings["env"])
    if theirs.maze is None or ours.maze is None:
        return
    if theirs.robot == ours.robot and theirs.wall_thickness != ours.wall_thickness:
        raise InputError(
            f"{source} was recorded among walls {theirs.wall_thickness} m thick, but this "
            f"run's are {ours.wall_thickness} m thick"
        )
    if (theirs.layout, theirs.robot) != (ours.layout, ours.robot):
        raise InputError(
            f"{source} was recorded with the {theirs.robot} in the maze {theirs.maze}, but "
            f"this run has the {ours.robot} in {ours.maze}"
        )


def _check_maze(source: str, data: TensorDict, env: EnvConfig) -> None:
    """Refuses the data as a whole. Nothing that is learned depends on the walls."""
    if env.maze is None:
        return
    position = data["achieved_goal"][:: 1 + len(data) // _SAMPLE]
    centres, halves = (position.new_tensor(part) for part in env.layout.boxes())
    stray = ((position < centres.amin(0)) | (position > centres.amax(0))).any(-1)
    for centre, half in zip(centres, halves, strict=True):
        stray |= ((position - centre).abs() < half).all(-1)
    if (share := float(stray.float().mean())) > _STRAY:
        raise InputError(
            f"{source} is from another maze: {share:.0%} of its positions lie in or beyond the "
            f"walls of {env.maze}. Name its maze with --maze"
        )
