"""An encoder whose Euclidean distances count steps."""

from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from mirage_tl.data.modules import PairData
from mirage_tl.data.trajectories import WindowSampler
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.models.encoder import BaseEncoder
from mirage_tl.models.networks import mlp, with_head
from mirage_tl.models.slow_features import SlowFeatures
from mirage_tl.parts.values import Positive, Weight, Widths

_PAIRS = 20_000  # from which a typical speed is measured
_SLACK = 0.01  # the mean squared excess of speed over 1 that the multiplier allows
_MULTIPLIER_RATE, _FIRST_MULTIPLIER = 0.01, 0.1
_MAX_GRAD_NORM = 1.0


def require_flat(specs: Specs, who: str) -> None:
    if specs.has_position or len(specs.observation) > 1:
        raise InputError(
            f"{who} takes flat observations whose goal is a whole observation: no images, and no "
            "achieved_goal (dataset.position=[])"
        )


def speeds(before: Tensor, after: Tensor, steps: Tensor) -> Tensor:
    """[n]: the distance a step between [n, width] points that lie [n] steps apart."""
    return (after - before).norm(dim=-1) / steps


class TemporalEncoder(BaseEncoder):
    """Spreads random states apart, while states that are k steps apart stay within distance k.

        maximise    E log(1 + d(s, s′) / saturation)
        subject to  E relu(d(sₜ, sₜ₊ₖ) / k − 1)² ≤ 0.01

    A Lagrange multiplier keeps the bound. Its inputs are slow features, so it does not depend on
    how the columns are scaled or mixed. No pair spans a jump, such as a teleport.
    """

    steps = 3000
    latent_size = 16
    hidden: Widths = (128, 128, 128)
    window = 8
    saturation: Positive = 5.0
    """The steps beyond which spreading pays only logarithmically. A large one flattens the map."""
    reach: Positive = 2.0
    """The distance beyond which it pays nothing, in deviations of the slowest feature. Without
    this, a region that only jumps can reach would fly off and warp the rest."""
    spread_weight: Weight = 1.0
    """The weight of that objective."""
    contrastive_weight: Weight = 0.0
    """The weight of InfoNCE (eq. 2), with minus the distance over `window` as the logit."""

    scale: Tensor
    log_multiplier: Tensor

    def check(self, specs: Specs) -> None:
        require_flat(specs, "the temporal encoder")

    def build(self, specs: Specs) -> None:
        self.features = SlowFeatures(size := specs.observation[0])
        if self.backbone is None:
            self.trunk = mlp(size, self.hidden, self.latent_size)
        else:
            self.trunk = with_head(self.backbone, (size,), self.latent_size)
        self._trunk_shape = (size,)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("log_multiplier", torch.zeros(()))

    def prepare(self, trajectories: TensorDict) -> None:
        """The output's scale starts as the steps in which the slowest feature moves by 1."""
        self.features.fit(trajectories)
        data = self.features.between_jumps(trajectories)
        first, later = WindowSampler(data["episode"], length=1).pairs(_PAIRS, self.window)
        self._pairs = data["observation"][first], data["observation"][later], later - first
        before, after = (self.features(each)[:, :1] for each in self._pairs[:2])
        slowest = speeds(before, after, later - first)
        self.scale /= slowest[slowest > 0].quantile(0.9)

    def datamodule(self, trajectories: TensorDict) -> PairData:
        return super().datamodule(self.features.between_jumps(trajectories))

    @property
    def reach_in_steps(self) -> Any:
        return self.reach * self.scale

    def encode(self, state: Tensor) -> Tensor:
        inputs = self.features(state) * self.features.slowness.sqrt()  # noise counts least
        return self.scale * self.through_trunk(inputs).float()

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        before, after = self.encode(torch.stack([batch["state"], batch["later_state"]]))
        excess = (speeds(before, after, batch["offset"]) - 1).relu().square().mean()
        if self.training:
            self.log_multiplier += _MULTIPLIER_RATE * (excess.detach() / _SLACK - 1).clamp(max=2)
        apart = torch.cdist(*before.chunk(2)).clamp(max=self.reach_in_steps)
        terms = {"excess": excess, "spread": torch.log1p(apart / self.saturation).mean()}
        multiplier = _FIRST_MULTIPLIER * self.log_multiplier.exp()
        loss = self.spread_weight * (multiplier * excess - terms["spread"])
        if self.contrastive_weight:
            logits = -torch.cdist(before, after) / self.window
            own = torch.arange(len(logits), device=logits.device)
            terms["contrastive"] = (
                F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)
            ) / 2
            loss = loss + self.contrastive_weight * terms["contrastive"]
        return {"loss": loss, **terms}

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        nn.utils.clip_grad_norm_(self.parameters(), _MAX_GRAD_NORM, foreach=True)

    @torch.no_grad()
    def on_fit_end(self) -> None:
        """Rescales the latents so that a brisk step, the upper quartile, has length 1."""
        before, after, steps = (each.to(self.device) for each in self._pairs)
        found = speeds(self.encode(before), self.encode(after), steps)
        self.scale /= found[found > 0].quantile(0.75)
