"""The Muon optimiser: momentum whose update has all its singular values near 1."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the quintic that torch.optim.Muon uses
_ITERATIONS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """[n, rows, columns] matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):  # X ← aX + (bG + cG²)X, where G = XXᵀ
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """For weight matrices, with Nesterov momentum and no weight decay.

    `torch.optim.Muon` iterates in bfloat16, which on a CPU without it costs more than the rest of a
    PPO update. This iterates in float32, over all matrices of one shape at once.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, momentum: float = 0.9) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum})

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                by_shape[matrix.shape].append(matrix)
            for matrices in by_shape.values():
                self._update(matrices, group["lr"], group["momentum"])
        return loss

    @torch.no_grad()
    def _update(self, matrices: list[Any], lr: float, momentum: float) -> None:
        directions = []
        for matrix in matrices:
            state = self.state[matrix]
            if not state:
                state["average"] = torch.zeros_like(matrix)
            state["average"].lerp_(matrix.grad, 1 - momentum)
            directions.append(matrix.grad.lerp(state["average"], momentum))
        for matrix, update in zip(matrices, orthogonalise(torch.stack(directions)), strict=True):
            matrix.sub_(update, alpha=lr)
