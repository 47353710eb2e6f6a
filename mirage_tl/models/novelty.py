"""Random network distillation: a reward for states that a predictor has not yet learned."""

import torch
from torch import Tensor, nn

from mirage_tl.models.networks import Normaliser, mlp

_HIDDEN, _FEATURES = [128], 32


class Novelty(nn.Module):
    """The error of a trained network at imitating a fixed random one."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.normaliser = Normaliser(size, limit=5.0)
        self.target = mlp(size, _HIDDEN, _FEATURES).requires_grad_(False)
        self.predictor = mlp(size, _HIDDEN, _FEATURES)

    def forward(self, state: Tensor) -> Tensor:
        """[..., 1]: the predictor's squared error, which is also its loss."""
        state = self.normaliser(state)
        return (self.predictor(state) - self.target(state)).square().mean(-1, keepdim=True)

    @torch.no_grad()
    def bonus(self, states: Tensor) -> Tensor:
        """The errors over a rollout, scaled to a standard deviation of 1."""
        self.normaliser.update(states)
        error = self(states)
        return error / (error.std() + 1e-12)
