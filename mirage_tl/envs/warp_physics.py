"""The MuJoCo Warp back end. Nothing else imports Warp."""

from collections.abc import Callable

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp
from torch import Tensor

from mirage_tl.errors import SimulationError

# The other bits report a solver at its iteration limit or a diverged world, not lost physics.
_DROPPED = int(
    mjw.OverflowType.ALL
    & ~(mjw.OverflowType.ITERATIONS | mjw.OverflowType.LS_ITERATIONS | mjw.OverflowType.BADQACC)
)


class WarpPhysics:
    """Worlds in single precision whose state is shared with torch, not copied.

    Warp's arrays are only ever written in place: the captured graphs hold their addresses. Warp's
    stream is ordered with torch's default stream, so call this from that stream.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        worlds: int,
        frame_skip: int,
        device: torch.device,
        max_contacts: int = 48,
        max_constraints: int = 160,
        contact_forces: bool = False,
    ) -> None:
        wp.config.log_level = wp.LOG_WARNING
        wp.init()
        self._device = wp.device_from_torch(device)
        self._frame_skip, self._contact_forces = frame_skip, contact_forces
        with wp.ScopedDevice(self._device):
            self._model = mjw.put_model(model)
            self._model.opt.warn_overflow = 0
            self._data = mjw.make_data(model, worlds, nconmax=max_contacts, njmax=max_constraints)
            self._mask = wp.zeros(worlds, dtype=wp.bool)
        self.qpos = wp.to_torch(self._data.qpos)
        self.qvel = wp.to_torch(self._data.qvel)
        self.external_forces = wp.to_torch(self._data.cfrc_ext)
        self._control = wp.to_torch(self._data.ctrl)
        self._flags = wp.to_torch(self._data.overflow)
        # The worst flags so far. The host reads a copy, so a step never waits for the device.
        self._dropped = torch.zeros((), dtype=self._flags.dtype, device=device)
        self._dropped_on_host = torch.zeros(
            (), dtype=self._flags.dtype, pin_memory=self._device.is_cuda
        )
        self._graphs: dict[str, wp.Graph] = {}

    def _launch(self, name: str, kernels: Callable[[], None]) -> None:
        """On a GPU, later calls replay the first. Python would take many times as long."""
        with wp.ScopedDevice(self._device):
            if name in self._graphs:
                wp.capture_launch(self._graphs[name])
                return
            kernels()  # also loads them, before a capture needs them
            if self._device.is_cuda:
                with wp.ScopedCapture() as capture:
                    kernels()  # recorded, not run
                self._graphs[name] = capture.graph

    def step(self, control: Tensor) -> Tensor:
        self._control.copy_(control)
        self._launch("step", self._advance)
        diverged = (self._flags & int(mjw.OverflowType.BADQACC)).bool()
        diverged |= ~(self.qpos.isfinite().all(-1) & self._control.isfinite().all(-1))
        # A diverged world may touch everything at once; it is thrown away, so that is no loss.
        dropped = (self._flags & _DROPPED).masked_fill(diverged, 0).max()
        self._dropped = torch.maximum(self._dropped, dropped)
        self._dropped_on_host.copy_(self._dropped, non_blocking=True)
        _raise_on_overflow(self._dropped_on_host)
        return diverged

    def _advance(self) -> None:
        for _ in range(self._frame_skip):
            mjw.step(self._model, self._data)
        if self._contact_forces:
            mjw.rne_postconstraint(self._model, self._data)

    def reset(self, mask: Tensor) -> None:
        _raise_on_overflow(self._dropped)
        wp.to_torch(self._mask).copy_(mask)
        self._launch("reset", lambda: mjw.reset_data(self._model, self._data, self._mask))

    def set_integrator(self, integrator: int) -> None:
        self._model.opt.integrator = integrator
        self._graphs.pop("step", None)


def _raise_on_overflow(flags: Tensor) -> None:
    if bits := int(flags):
        raise SimulationError(
            f"MuJoCo Warp ran out of room ({mjw.OverflowType(bits).name}) and dropped contacts or "
            "constraints: raise max_contacts or max_constraints"
        )
