"""The layers that the models share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(inputs: int, hidden: Sequence[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise([inputs, *hidden]):
        layers += [nn.Linear(before, after), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], outputs))


class EnsembleMLP(nn.Module):
    """Independent perceptrons in one batched product a layer: [members, batch, width]."""

    def __init__(self, members: int, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in pairwise([inputs, *hidden, outputs]):
            bound = before**-0.5  # as nn.Linear starts
            self.weights.append(torch.empty(members, before, after).uniform_(-bound, bound))
            self.biases.append(torch.zeros(members, 1, after))

    def forward(self, x: Tensor) -> Tensor:
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, nn.functional.silu(x) if layer else x, weight)
        return x


class Normaliser(nn.Module):
    """Standardises by the mean and variance of all that `update` has seen, on every rank."""

    moments: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, size: int, limit: float = 10.0) -> None:
        super().__init__()
        self.limit = limit
        self.register_buffer("moments", torch.zeros(3, size, dtype=torch.float64))  # Σ1, Σx, Σx²
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        x = x.flatten(end_dim=-2).double()
        moments = torch.stack([x.new_full(x.shape[1:], len(x)), x.sum(0), x.square().sum(0)])
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(moments)
        self.moments += moments
        _, mean, mean_square = self.moments / self.moments[0]
        self.mean.copy_(mean)
        self.scale.copy_((mean_square - mean**2 + 1e-4).rsqrt())

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.scale).clamp(-self.limit, self.limit)
