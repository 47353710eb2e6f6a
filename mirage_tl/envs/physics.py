"""The interface to the simulators, the model that they share, and the back end for CPUs."""

from typing import Literal, Protocol

import mujoco
import torch
from mujoco.batch import Batch
from torch import Tensor

from mirage_tl.envs.maze import CELL_SIZE, WALL_HEIGHT, Maze
from mirage_tl.envs.robots import Robot

Integrator = Literal["exact", "euler"]


class Physics(Protocol):
    """A batch of worlds of one model. `qpos` and `qvel` are live views: copy what you keep."""

    qpos: Tensor  # [worlds, nq]
    qvel: Tensor  # [worlds, nv]

    def step(self, control: Tensor) -> Tensor:
        """Holds [worlds, nu] controls for one action. Returns [worlds], true where diverged."""

    def reset(self, mask: Tensor) -> None:
        """Puts the masked worlds back to the model's initial state."""

    def set_integrator(self, integrator: int) -> None:
        """Goes on from the same states with another `mujoco.mjtIntegrator`."""


def build_model(robot: Robot, maze: Maze) -> mujoco.MjModel:
    """The robot among the maze's walls, with the stock environment's physics."""
    spec = mujoco.MjSpec.from_file(robot.mjcf())
    half_size = (CELL_SIZE / 2, CELL_SIZE / 2, WALL_HEIGHT / 2)
    for x, y in maze.centres(maze.walls):
        # With a static body each, far walls are culled in the broad phase, which is faster than
        # searching among the world body's geoms. The contacts are the same.
        wall = spec.worldbody.add_body(pos=(x, y, WALL_HEIGHT / 2))
        wall.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=half_size, contype=1, conaffinity=1)
    model = spec.compile()
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ISLAND)  # one robot, one island
    return model


class ThreadedPhysics:
    """C MuJoCo in double precision, on as many threads as torch uses."""

    _DIVERGENCE = (
        int(mujoco.mjtWarning.mjWARN_BADQPOS),
        int(mujoco.mjtWarning.mjWARN_BADQVEL),
        int(mujoco.mjtWarning.mjWARN_BADQACC),
        int(mujoco.mjtWarning.mjWARN_BADCTRL),
    )

    def __init__(self, model: mujoco.MjModel, worlds: int, frame_skip: int) -> None:
        self._batch = Batch(model, worlds, nthread=min(worlds, torch.get_num_threads()))
        self._frame_skip = frame_skip
        self._control = torch.from_numpy(self._batch.ctrl)
        self.qpos = torch.from_numpy(self._batch.qpos)
        self.qvel = torch.from_numpy(self._batch.qvel)

    def step(self, control: Tensor) -> Tensor:
        self._control.copy_(control)
        self._batch.step(nstep=self._frame_skip)
        # MuJoCo restarts a diverged world by itself, so only its warning counters tell.
        return torch.from_numpy(self._batch.warning[:, self._DIVERGENCE, 1].any(axis=1))

    def reset(self, mask: Tensor) -> None:
        self._batch.reset(mask.numpy(), stage=mujoco.mjtStage.mjSTAGE_NONE.value)

    def set_integrator(self, integrator: int) -> None:
        self._batch.expand("opt.integrator")[:] = integrator
