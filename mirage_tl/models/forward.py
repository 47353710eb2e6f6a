"""The forward world model: a probabilistic ensemble over residual latent steps (eq. 5)."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.data.modules import Sampled, Sampler
from mirage_tl.data.trajectories import WindowSampler, split
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.models.base import Model
from mirage_tl.models.networks import EnsembleMLP
from mirage_tl.parts.values import Count, Fraction

_STEP_SCALE = 0.1  # a step on the unit sphere is small: this keeps the outputs near 1
_MIN_STD = 1e-3  # bounds the likelihood


@dataclass(eq=False)
class WindowData(Sampled):
    """Batches of `latents`, [batch, horizon + 1, latent], and of the `actions` between them."""

    trajectories: TensorDict
    encoder: Any
    batch_size: int = 128
    horizon: int = 3

    def sampler(self, validation: bool, device: torch.device) -> Sampler:
        data = split(self.trajectories, validation).to(device)
        latents = self.encoder.to(device).encode_rows(data)
        windows = WindowSampler(data["episode"], self.horizon)
        steps = torch.arange(self.horizon + 1, device=device)

        def draw() -> TensorDict:
            rows = windows.starts(self.batch_size)[:, None] + steps
            batch = {"latents": latents[rows], "actions": data["action"][rows[:, :-1]]}
            return TensorDict(batch, [len(rows)])

        return draw


class ForwardModel(Model):
    """Predicts the next full-state latent from a latent and an action."""

    stage = "forward"

    batch_size = 128
    members: Annotated[Count, Field(le=256)] = 5
    """Networks in the ensemble."""
    horizon: Count = 3
    """Steps unrolled in training (H in eq. 5)."""
    decay: Fraction = 0.5
    """The weight of each unrolled step against the one before (ρ)."""

    def check(self, specs: Specs, collect_steps: int, task_episode_steps: int) -> None:
        if not specs.has_actions:
            raise InputError("the data has no actions, so it cannot serve the forward model")
        if not specs.states and self.horizon > (steps := min(collect_steps, task_episode_steps)):
            raise InputError(
                f"forward.horizon is longer than an episode of the data ({steps} steps)"
            )

    def build(self, specs: Specs, encoder_latent_size: int) -> None:
        inputs, outputs = encoder_latent_size + specs.action, 2 * encoder_latent_size
        self.ensemble = EnsembleMLP(self.members, inputs, self.hidden, outputs)

    def datamodule(self, trajectories: TensorDict, encoder: Any) -> WindowData:
        return WindowData(trajectories, encoder, self.batch_size, self.horizon, batches=self.steps)

    def forward(self, latent: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's mean and standard deviation. All are [members, batch, width]."""
        unit_scale = latent * math.sqrt(latent.shape[-1])
        step, spread = self.ensemble(torch.cat([unit_scale, action], dim=-1)).chunk(2, dim=-1)
        return latent + _STEP_SCALE * step, _MIN_STD + _STEP_SCALE * F.softplus(spread)

    def unroll(self, latent: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Means and deviations, [members, batch, steps, latent], for [batch, steps, action].

        Each member goes on from its own mean.
        """
        members = self.members
        latent = latent.expand(members, -1, -1)
        means, stds = [], []
        for action in actions.unbind(1):
            latent, std = self(latent, action.expand(members, -1, -1))
            means.append(latent)
            stds.append(std)
        return torch.stack(means, dim=2), torch.stack(stds, dim=2)

    def predict(self, latent: Tensor, action: Tensor) -> Tensor:
        """The members' mean next latent, on the unit sphere, for [n, width] values."""
        return F.normalize(self.unroll(latent, action[:, None])[0].mean(0)[:, 0], dim=-1)

    @torch.no_grad()
    def imagine(
        self, latent: Tensor, samples: int, steps: int, generator: torch.Generator
    ) -> Tensor:
        """Where random actions lead from [n, latent]: [n, samples, steps, latent].

        The members share the rollouts out, and each step is drawn from its member's Gaussian.
        Following the means instead would go nowhere: random actions cancel out in them.
        """
        members, count = self.members, len(latent)
        each = math.ceil(samples / members)
        latent = latent.repeat_interleave(each, dim=0).expand(members, -1, -1)
        path = []
        for _ in range(steps):
            action = latent.new_empty(members, count * each, self.specs.action)
            mean, std = self(latent, action.uniform_(-1, 1, generator=generator))
            latent = F.normalize(torch.normal(mean, std, generator=generator), dim=-1)
            path.append(latent)
        paths = torch.stack(path, dim=2).unflatten(1, (count, each))  # [members, n, each, ...]
        return paths.movedim(0, 2).flatten(1, 2)[:, :samples]

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        start, targets = batch["latents"][:, 0], batch["latents"][:, 1:]
        mean, std = self.unroll(start, batch["actions"])
        # L = -(1/M) Σ_m Σ_h ρ^(h-1) log N(z_{t+h}; μ_m, σ_m²)
        nll = ((targets - mean) / std).square() / 2 + std.log() + math.log(2 * math.pi) / 2
        weights = self.decay ** torch.arange(targets.shape[1], device=targets.device)
        return {
            "loss": (nll.sum(-1) * weights).sum(-1).mean(),
            "error": (mean.detach().mean(0) - targets).norm(dim=-1).mean(),
            "error_of_standing_still": (start[:, None] - targets).norm(dim=-1).mean(),
        }
