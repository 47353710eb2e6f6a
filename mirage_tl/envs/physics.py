"""The interface to the simulators, and the back ends for CPUs."""

from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from torch import Tensor

_DIVERGENCE = [
    int(mujoco.mjtWarning.mjWARN_BADQPOS),
    int(mujoco.mjtWarning.mjWARN_BADQVEL),
    int(mujoco.mjtWarning.mjWARN_BADQACC),
    int(mujoco.mjtWarning.mjWARN_BADCTRL),
]
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION  # the time, `qpos`, `qvel`, and then the rest


class Physics(Protocol):
    """A batch of simulations of one model. Its tensors are live views: copy what you keep."""

    qpos: Tensor  # [worlds, nq]
    qvel: Tensor  # [worlds, nv]
    external_forces: Tensor  # [worlds, bodies, 6] after a step, if the back end was asked for them
    state: tuple[Tensor, ...]  # [worlds, ...] each: all that the next step depends on

    def step(self, control: Tensor) -> Tensor:
        """Holds [worlds, nu] controls for one action. Returns [worlds], true where diverged."""

    def reset(self, mask: Tensor) -> None:
        """Puts the masked worlds back to the model's first keyframe, or else its defaults."""

    def set_integrator(self, integrator: int) -> None:
        """Goes on from the same states with another `mujoco.mjtIntegrator`."""


class ThreadedPhysics:
    """C MuJoCo in double precision, on as many threads as torch uses."""

    external_forces: Tensor

    def __init__(self, model: mujoco.MjModel, worlds: int, frame_skip: int) -> None:
        self._batch = Batch(model, worlds, nthread=min(worlds, torch.get_num_threads()))
        self._frame_skip = frame_skip
        self._control = torch.from_numpy(self._batch.ctrl)
        self.qpos = torch.from_numpy(self._batch.qpos)
        self.qvel = torch.from_numpy(self._batch.qvel)
        self.state = tuple(map(torch.from_numpy, (self._batch.state, self._batch.warning)))

    def step(self, control: Tensor) -> Tensor:
        self._control.copy_(control)
        self._batch.step(nstep=self._frame_skip)
        # MuJoCo restarts a diverged world by itself, so only its warning counters tell.
        return torch.from_numpy(self._batch.warning[:, _DIVERGENCE, 1].any(axis=1))

    def reset(self, mask: Tensor) -> None:
        keyframe = 0 if self._batch.model.nkey else -1
        self._batch.reset(mask.numpy(), keyframe, stage=mujoco.mjtStage.mjSTAGE_NONE.value)

    def set_integrator(self, integrator: int) -> None:
        self._batch.expand("opt.integrator")[:] = integrator


class ContactPhysics:
    """As `ThreadedPhysics`, with the external forces that the reference environment reports.

    Those come from `mj_rnePostConstraint` after the last RK4 stage, which `Batch` cannot call. So
    here each thread takes its worlds through one `MjData`, at the price of a loop in Python.
    """

    def __init__(self, model: mujoco.MjModel, worlds: int, frame_skip: int) -> None:
        threads = min(worlds, torch.get_num_threads())
        self._model, self._frame_skip = model, frame_skip
        self._pool = ThreadPoolExecutor(threads)
        self._data = [mujoco.MjData(model) for _ in range(threads)]
        self._shares = np.array_split(np.arange(worlds), threads)
        self._initial = np.zeros(mujoco.mj_stateSize(model, _STATE))
        mujoco.mj_resetDataKeyframe(model, self._data[0], 0)  # with no keyframe, to the defaults
        mujoco.mj_getState(model, self._data[0], self._initial, _STATE)
        self._states = np.tile(self._initial, (worlds, 1))
        self._controls = np.zeros((worlds, model.nu))
        self._forces = np.zeros((worlds, model.nbody, 6))
        self._warnings = np.zeros((worlds, mujoco.mjtWarning.mjNWARNING.value), dtype=int)
        self.state: tuple[Tensor, ...] = (torch.from_numpy(self._states),)
        self.qpos = self.state[0].narrow(1, 1, model.nq)
        self.qvel = self.state[0].narrow(1, 1 + model.nq, model.nv)
        self.external_forces = torch.from_numpy(self._forces)

    def step(self, control: Tensor) -> Tensor:
        torch.from_numpy(self._controls).copy_(control)
        list(self._pool.map(self._advance, self._data, self._shares))
        return torch.from_numpy(self._warnings[:, _DIVERGENCE].any(axis=1))

    def _advance(self, data: mujoco.MjData, worlds: np.ndarray) -> None:
        model = self._model
        control, forces, warnings = data.ctrl, data.cfrc_ext, data.warning.number
        for world in worlds.tolist():
            state = self._states[world]
            mujoco.mj_setState(model, data, state, _STATE)
            control[:], warnings[:] = self._controls[world], 0
            mujoco.mj_step(model, data, self._frame_skip)
            mujoco.mj_rnePostConstraint(model, data)
            mujoco.mj_getState(model, data, state, _STATE)
            self._forces[world], self._warnings[world] = forces, warnings

    def reset(self, mask: Tensor) -> None:
        self._states[mask.numpy()] = self._initial

    def set_integrator(self, integrator: int) -> None:
        self._model.opt.integrator = integrator
