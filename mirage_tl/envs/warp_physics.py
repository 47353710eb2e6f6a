"""The MuJoCo Warp back end. Nothing else imports Warp."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp
from torch import Tensor

from mirage_tl.errors import InputError, SimulationError

# The other bits report a solver at its iteration limit or a diverged world, not lost physics.
_DROPPED = int(
    mjw.OverflowType.ALL
    & ~(mjw.OverflowType.ITERATIONS | mjw.OverflowType.LS_ITERATIONS | mjw.OverflowType.BADQACC)
)


class WarpPhysics:
    """Worlds in single precision whose state is shared with torch, not copied.

    Warp's arrays are only ever written in place: the captured graphs hold their addresses.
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
        if device.type == "cuda" and not wp.is_cuda_available():
            raise InputError(
                "torch can use this GPU and MuJoCo Warp cannot: it needs NVIDIA's driver R580 or "
                "newer. Update the driver, or hide the GPU with CUDA_VISIBLE_DEVICES="
            )
        self._device = wp.device_from_torch(device)
        self._frame_skip, self._contact_forces = frame_skip, contact_forces
        with wp.ScopedDevice(self._device):
            try:
                self._model = mjw.put_model(model)
            except NotImplementedError as error:
                raise InputError(
                    f"MuJoCo Warp cannot simulate this model ({error}): use the mujoco backend"
                ) from None
            self._model.opt.warn_overflow = 0
            self._data = mjw.make_data(model, worlds, nconmax=max_contacts, njmax=max_constraints)
            self._mask = wp.zeros(worlds, dtype=wp.bool)
            self._keyframes = wp.zeros(worlds, dtype=wp.int32) if model.nkey else None
        self.qpos = wp.to_torch(self._data.qpos)
        self.qvel = wp.to_torch(self._data.qvel)
        self.external_forces = wp.to_torch(self._data.cfrc_ext)
        self._control = wp.to_torch(self._data.ctrl)
        self._flags = wp.to_torch(self._data.overflow)
        others = self._data.act, self._data.qacc_warmstart, self._data.time
        self.state = self.qpos, self.qvel, self._flags, *map(wp.to_torch, others)
        # The worst flags so far. The host reads a copy, so a step never waits for the device.
        self._dropped = torch.zeros((), dtype=self._flags.dtype, device=device)
        self._dropped_on_host = torch.zeros(
            (), dtype=self._flags.dtype, pin_memory=self._device.is_cuda
        )
        self._graphs: dict[str, wp.Graph] = {}

    def _launch(self, name: str, kernels: Callable[[], None]) -> None:
        """On a GPU, later calls replay the first. Python would take many times as long."""
        with wp.ScopedDevice(self._device), _in_order(self.qpos.device):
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
        if self._keyframes is None:
            wp.to_torch(self._mask).copy_(mask)
            reset = partial(mjw.reset_data, self._model, self._data, self._mask)
        else:
            wp.to_torch(self._keyframes).copy_(mask.int() - 1)  # -1 leaves a world alone
            reset = partial(mjw.reset_data_keyframe, self._model, self._data, self._keyframes)
        self._launch("reset", reset)

    def set_integrator(self, integrator: int) -> None:
        self._model.opt.integrator = integrator
        self._graphs.pop("step", None)


@contextmanager
def _in_order(device: torch.device) -> Iterator[None]:
    """Warp's stream is ordered with torch's default one alone, and a collector may use another."""
    if device.type != "cuda" or (
        (current := torch.cuda.current_stream(device)) == torch.cuda.default_stream(device)
    ):
        yield
        return
    torch.cuda.default_stream(device).wait_stream(current)
    yield
    current.wait_stream(torch.cuda.default_stream(device))


def _raise_on_overflow(flags: Tensor) -> None:
    if bits := int(flags):
        raise SimulationError(
            f"MuJoCo Warp ran out of room ({mjw.OverflowType(bits).name}) and dropped contacts or "
            "constraints: raise max_contacts or max_constraints"
        )
