"""A fixed, nonlinear and noisy view of positions, under which distance in goal space misleads."""

import math
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from mirage_tl.envs.specs import Specs
from mirage_tl.parts.base import Stage
from mirage_tl.parts.values import Weight, Whole, seed_for

_NUISANCES = 4
_LENGTH_SCALE = 2.0  # metres: a feature's phase moves by about a radian over this distance


class View(Stage):
    """A benchmark for encoders: positions and goals reach them only through a `Sensor`."""

    stored = False

    size: Annotated[Whole, Field(le=1024)] = 0
    """The number of features. With 0, the encoder sees positions as they are."""
    noise: Weight = 0.3
    """The standard deviation of the noise on each feature. The features' own is 0.71."""
    nuisance: Weight = 1.0
    """How far four random variables, drawn anew at each look, shift the features' phases."""

    def applies(self) -> bool:
        return self.size > 0

    def build(self, specs: Specs, seed: int) -> Self:
        self._position_size, self._seed = specs.goal[0], seed
        return self

    def sensor(self, purpose: str) -> Sensor:
        """One whose noise is independent of that for other purposes."""
        return Sensor(self, self._position_size, seed_for(self._seed, f"view of the {purpose}"))


class Sensor(nn.Module):
    """v = sin(W·xy + b + nuisance · U·ξ) + noise · ε, where ξ and ε are drawn at each look.

    ε is a sensor's noise. ξ is like the lighting: a few unknowns that shift all features together.
    W, b and U are the same in every run.
    """

    frequencies: Tensor
    phases: Tensor
    shifts: Tensor

    def __init__(self, view: View, position_size: int, seed: int) -> None:
        super().__init__()
        self.view, self._seed = view, seed
        self._generators: dict[torch.device, torch.Generator] = {}
        fixed, size = torch.Generator().manual_seed(0), view.size
        weights = {
            "frequencies": torch.randn(position_size, size, generator=fixed) / _LENGTH_SCALE,
            "phases": 2 * math.pi * torch.rand(size, generator=fixed),
            "shifts": torch.randn(_NUISANCES, size, generator=fixed) / math.sqrt(_NUISANCES),
        }
        for name, tensor in weights.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, position: Tensor) -> Tensor:
        view, device = self.view, position.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        shape = (*position.shape[:-1], _NUISANCES + view.size)
        random = torch.randn(shape, generator=self._generators[device], device=device)
        nuisance, noise = random.split((_NUISANCES, view.size), dim=-1)
        phase = position @ self.frequencies + self.phases + view.nuisance * nuisance @ self.shifts
        return phase.sin() + view.noise * noise
