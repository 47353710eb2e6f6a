"""The protocols by which OGBench collected its point and ant mazes' datasets, in batches.

The physics is its environments' own compiled model. This is the data's expert, not a learner, so
it reads the walls.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from numpy.typing import NDArray
from scipy.sparse.csgraph import shortest_path

from mirage_tl.errors import InputError

Array = NDArray[np.float64]
Indices = NDArray[np.int64]
Expert = Callable[[Array, Array], Array]  # observations and unit directions [n, 2] to actions

_JITTER = 1.0  # metres, on each axis, of starts and goals
_RESET_NOISE = 0.1
_POINT_STRIDE = 0.2  # metres that a unit action displaces the point mass
_TELEPORT_REACH = 1.5  # teleports act within this multiple of their drawn radius
_STITCH_CELLS = 4  # from a stitch episode's start to its goal
_EXPLORE_HOLD = 10  # steps for which an explore episode keeps its direction
_NAME = re.compile(
    r"(pointmaze|antmaze)-(medium|large|giant|teleport)-(navigate|stitch|explore)(?:-v0)?"
)


@dataclass(frozen=True)
class Protocol:
    """How one dataset is collected, with the arguments that OGBench used."""

    env: str  # its Gymnasium id
    kind: str  # navigate, stitch or explore
    episodes: int
    rows: int  # in each episode
    noise: float  # the standard deviation that is added to the expert's actions

    @classmethod
    def named(cls, name: str) -> Protocol:
        """The protocol of a dataset such as `pointmaze-giant-stitch`."""
        if not (match := _NAME.fullmatch(name)):
            raise InputError(
                f"{name} is not a dataset that can be collected: join pointmaze or antmaze; "
                "medium, large, giant or teleport; and navigate, stitch or explore"
            )
        robot, maze, kind = match.groups()
        episodes, rows = {
            "navigate": (500, 2001) if maze == "giant" else (1000, 1001),
            "stitch": (5000, 201),
            "explore": (10_000, 501),
        }[kind]
        noise = 1.0 if kind == "explore" else 0.5 if robot == "pointmaze" else 0.2
        return cls(f"{robot}-{maze}-v0", kind, episodes, rows, noise)


class Routes:
    """A maze's free cells and the routes between them, which take no account of teleports.

    Attributes:
        centres: [cells, 2] positions.
        apart: [cells, cells] moves between two cells.
        toward: [cells, cells] the next cell from the row's cell to the column's.
        junctions: The cells that are not part of a straight corridor.
    """

    def __init__(self, env: Any) -> None:
        free = env.maze_map == 0
        self.ij = np.argwhere(free)
        self.centres = np.array([env.ij_to_xy(ij) for ij in self.ij], dtype=float)
        self.apart = shortest_path(np.abs(self.ij[:, None] - self.ij).sum(-1) == 1, unweighted=True)
        own = np.arange(len(self.ij))
        number = np.full(free.shape, -1)
        number[free] = own
        # OGBench breaks ties between equally short routes in this order.
        sides = np.stack([number[*(self.ij + d).T] for d in ((-1, 0), (0, -1), (1, 0), (0, 1))], 1)
        options = np.column_stack([own, np.where(sides < 0, own[:, None], sides)])
        self.toward = np.take_along_axis(options, self.apart[options].argmin(1), 1)
        up, left, down, right = (sides >= 0).T
        self.junctions = own[~((up == down) & (left == right) & (up != left))]

    def at(self, xy: Array) -> Indices:
        """The cell that holds each of [n, 2] positions."""
        return np.square(xy[:, None] - self.centres).sum(-1).argmin(1)


class Copies:
    """Copies of one unwrapped OGBench maze environment, stepped together."""

    def __init__(self, env: Any, count: int, rng: np.random.Generator) -> None:
        self._env, self._rng, self._is_point = env, rng, env.model.nq == 2
        env.model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ISLAND)  # one robot has one
        self._batch = Batch(env.model, count, nthread=min(count, torch.get_num_threads()))
        self.qpos, self.qvel = self._batch.qpos, self._batch.qvel  # live views

    def observe(self) -> Array:
        """[n, columns] observations, as a copy."""
        return self.qpos.copy() if self._is_point else np.hstack([self.qpos, self.qvel])

    def reset(self, xy: Array) -> None:
        """Stands the robots at [n, 2] positions, with OGBench's noise on their other state."""
        self._batch.reset(np.ones(len(xy), bool), stage=mujoco.mjtStage.mjSTAGE_NONE.value)
        self.qpos += self._rng.uniform(-_RESET_NOISE, _RESET_NOISE, self.qpos.shape)
        self.qvel += self._rng.normal(0, _RESET_NOISE, self.qvel.shape)
        self.qpos[:, :2] = xy

    def step(self, action: Array, goal: Array) -> tuple[Array, NDArray[np.bool_]]:
        """Takes [n, actions]. Returns observations, and which robots reached their [n, 2] goals.

        As in OGBench, both are from before any teleport, so a jump shows one step late.
        """
        if self._is_point:  # The action is a displacement; the physics only resolves contacts.
            self.qpos += _POINT_STRIDE * action
            self.qvel[:] = 0
        else:
            self._batch.ctrl[:] = action
        self._batch.step(nstep=self._env.frame_skip)
        observation, xy = self.observe(), self.qpos[:, :2]
        arrived = np.linalg.norm(xy - goal, axis=1) <= self._env._goal_tol
        if teleports := self._env._teleport_info:
            gaps = np.linalg.norm(xy[:, None] - teleports["teleport_in_xys"], axis=-1)
            caught = gaps.min(1) <= _TELEPORT_REACH * teleports["teleport_radius"]
            xy[caught] = self._rng.choice(teleports["teleport_out_xys"], caught.sum())
        return observation, arrived


def collect_episodes(
    protocol: Protocol, env: Any, expert: Expert, count: int, rng: np.random.Generator
) -> dict[str, NDArray]:
    """`count` whole episodes, one after another, as the arrays of an OGBench file."""
    cells, copies = Routes(env), Copies(env, count, rng)

    def somewhere_in(cell: Indices) -> Array:
        return cells.centres[cell] + rng.uniform(-_JITTER, _JITTER, (len(cell), 2))

    start = rng.integers(len(cells.centres), size=count)
    if protocol.kind == "stitch":
        allowed = cells.apart[start] == _STITCH_CELLS
        goal = np.where(allowed.any(1), (allowed * rng.random(allowed.shape)).argmax(1), start)
    else:
        goal = rng.choice(cells.junctions, count)
    goal_xy = somewhere_in(goal)
    copies.reset(somewhere_in(start))
    observation = copies.observe()
    widths = {"observations": observation.shape[1], "actions": env.model.nu}
    widths |= {"qpos": env.model.nq, "qvel": env.model.nv}
    data = {key: np.empty((count, protocol.rows, n), np.float32) for key, n in widths.items()}
    for step in range(protocol.rows):
        if protocol.kind != "explore":  # Even in the goal's cell, the aim is the cell's centre.
            xy = copies.qpos[:, :2]
            heading = cells.centres[cells.toward[cells.at(xy), goal]] - xy
        elif step % _EXPLORE_HOLD == 0:
            heading = rng.normal(size=(count, 2))
        direction = heading / (np.linalg.norm(heading, axis=1, keepdims=True) + 1e-6)
        action = rng.normal(expert(observation, direction), protocol.noise).clip(-1, 1)
        for key, value in zip(data, (observation, action, copies.qpos, copies.qvel), strict=True):
            data[key][:, step] = value
        observation, arrived = copies.step(action, goal_xy)
        if protocol.kind == "navigate":
            goal[arrived] = rng.choice(cells.junctions, arrived.sum())
            goal_xy[arrived] = somewhere_in(goal[arrived])
    flat = {key: value.reshape(-1, value.shape[-1]) for key, value in data.items()}
    return flat | {"terminals": np.tile(np.arange(protocol.rows) == protocol.rows - 1, count)}
