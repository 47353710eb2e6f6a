"""A fixed, nonlinear and noisy view of positions, under which distance in goal space misleads."""

import math

import torch
from torch import Tensor, nn

from mirage_tl.config import ViewConfig

_NUISANCES = 4
_LENGTH_SCALE = 2.0  # metres: a feature's phase moves by about a radian over this distance


class View(nn.Module):
    """v = sin(W·xy + b + nuisance · U·ξ) + noise · ε, where ξ and ε are drawn at each look.

    ε is a sensor's noise. ξ is like the lighting: a few unknowns that shift all features together.
    W, b and U are the same in every run.
    """

    frequencies: Tensor
    phases: Tensor
    shifts: Tensor

    def __init__(self, config: ViewConfig, position_size: int, seed: int) -> None:
        super().__init__()
        self.config, self._seed = config, seed
        self._generators: dict[torch.device, torch.Generator] = {}
        fixed, size = torch.Generator().manual_seed(0), config.size
        weights = {
            "frequencies": torch.randn(position_size, size, generator=fixed) / _LENGTH_SCALE,
            "phases": 2 * math.pi * torch.rand(size, generator=fixed),
            "shifts": torch.randn(_NUISANCES, size, generator=fixed) / math.sqrt(_NUISANCES),
        }
        for name, tensor in weights.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, position: Tensor) -> Tensor:
        config, device = self.config, position.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        shape = (*position.shape[:-1], _NUISANCES + config.size)
        random = torch.randn(shape, generator=self._generators[device], device=device)
        nuisance, noise = random.split((_NUISANCES, config.size), dim=-1)
        phase = position @ self.frequencies + self.phases + config.nuisance * nuisance @ self.shifts
        return phase.sin() + config.noise * noise
