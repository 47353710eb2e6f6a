"""Slow feature analysis, which frees a learner from the units, order and mixing of its columns."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from mirage_tl.blocks import in_blocks
from mirage_tl.data.trajectories import WindowSampler
from mirage_tl.errors import InputError
from mirage_tl.graph.temporal import split_at_jumps

_SAMPLE = 200_000  # rows that the covariances are estimated from
_SPAN = 8  # steps, at most, over which a column's speed is measured
_ROUNDS = 3  # jumps and slowness depend on each other, so they are estimated in turn
_NULL = 1e-10  # of the largest variance: a direction with less is constant
_BLOCK = 2**16  # rows


class SlowFeatures(nn.Module):
    """An affine map to uncorrelated columns of unit variance, the slowest first.

    Unlike plain whitening, it gives the same columns after any invertible linear map of its inputs.
    Columns of pure noise come last. Constant or repeated ones become zeros.

    Attributes:
        slowness: [columns]: the inverse variance of each one's moves, with the largest scaled to 1.
    """

    origin: Tensor
    matrix: Tensor
    slowness: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        # In double precision, since raw columns may be badly conditioned.
        self.register_buffer("origin", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("matrix", torch.eye(size, dtype=torch.float64))
        self.register_buffer("slowness", torch.ones(size))

    def forward(self, observation: Tensor) -> Tensor:
        return ((observation - self.origin) @ self.matrix).float()

    def fit(self, trajectories: TensorDict) -> None:
        observation, episode = trajectories["observation"], trajectories["episode"]
        sample = observation[:: 1 + len(observation) // _SAMPLE].double()
        self.origin, spread = sample.mean(0), sample.std(0)
        if not spread.any():
            raise InputError("the data's observations never change")
        spread = spread.masked_fill(spread == 0, torch.inf)
        standardised = (sample - self.origin) / spread
        variance, axes = torch.linalg.eigh(torch.atleast_2d(standardised.T.cov()))
        varies = variance > _NULL * variance[-1]
        whitening, count = axes[:, varies] / variance[varies].sqrt() / spread[:, None], varies.sum()
        self.matrix.zero_(), self.slowness.zero_()
        for _ in range(_ROUNDS):
            first, later = WindowSampler(episode, length=1).pairs(_SAMPLE, _SPAN)
            moves = (observation[later].double() - observation[first]) @ whitening
            speed, basis = torch.linalg.eigh(moves.T @ moves / len(moves))
            matrix, speed = whitening @ basis, speed.clamp(min=_NULL * float(speed[-1]))
            # An eigenvector's sign is arbitrary, so each column is turned to skew upwards.
            skew = ((sample - self.origin) @ matrix).pow(3).mean(0)
            self.matrix[:, :count] = matrix * torch.where(skew < 0, -1, 1)
            self.slowness[:count] = speed[0] / speed
            episode = self.between_jumps(trajectories)["episode"]

    def between_jumps(self, trajectories: TensorDict) -> TensorDict:
        """The trajectories, with an episode ending wherever the slow columns jump."""
        slow = in_blocks(
            lambda rows: self(rows) * self.slowness, trajectories["observation"], _BLOCK
        )
        return trajectories.copy().set("episode", split_at_jumps(slow, trajectories["episode"])[0])
