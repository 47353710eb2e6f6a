"""Encoders: the interface, and the paper's masked contrastive one (section 3.2)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from mirage_tl.blocks import in_blocks
from mirage_tl.data.modules import PairData
from mirage_tl.data.trajectories import goals_as_seen, split, states_of
from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.models.base import Model
from mirage_tl.models.networks import FourierFeatures, Normaliser, mlp, with_head
from mirage_tl.parts.values import AUTO, Auto, Count, Fraction, Positive, Weight, Whole, Widths

_ENCODED_AT_ONCE = 2**19  # values of states
_SUMMED_AT_ONCE = 2**24  # values whose moments are summed, in double precision
_PROBE_ROWS = 4096


def info_nce(anchors: Tensor, positives: Tensor, temperature: float) -> Tensor:
    """Eq. 2: each row must pick its own pair out of the batch, in both directions."""
    logits = (anchors / temperature) @ positives.T
    by_row, by_column = (logits.log_softmax(dim).diagonal().mean() for dim in (1, 0))
    return -(by_row + by_column) / 2


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().sum(-1).mean()


def linear_probe(x: Tensor, y: Tensor, held_x: Tensor, held_y: Tensor) -> Tensor:
    """R² of each column of `held_y`, from a ridge regression of `y` on `x`."""
    x, held_x = (F.pad(values.double(), (0, 1), value=1.0) for values in (x, held_x))
    ridge = 1e-6 * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # Latents that are NaN give NaN. On a GPU, `solve` would raise before the weights are checked.
    weights = torch.linalg.solve_ex(x.T @ x + ridge, x.T @ y.double()).result
    error = (held_x @ weights - held_y).square().mean(0)
    return (1 - error / held_y.var(0, correction=0).clamp(min=1e-12)).float()


class BaseEncoder(Model):
    """Maps states and goals into one latent space. A subclass supplies `losses`, for `PairData`.

    A state is an observation, followed by its position if it has one. Unless `build` and `encode`
    are overridden, it is standardised and passed through the `backbone` or a perceptron. A goal is
    then encoded as a state at that position whose other values are the data's means.
    """

    stage = "encoder"

    steps: Whole = 2000
    """Optimiser steps. With none, the encoder is an untrained control."""
    latent_size: Count = 32
    """Dimensions of the latent."""
    backbone: nn.Module | None = None
    """In place of the `hidden` layers: from a batch of inputs to features, of any width."""
    window: Count = 32
    """A pair of states for training lies at most this many steps apart."""

    def check(self, specs: Specs) -> None:
        if not specs.has_position and specs.goal != specs.observation:
            raise InputError("without an achieved_goal, a goal must be shaped as an observation is")

    def build(self, specs: Specs) -> None:
        self.build_trunk(specs, specs.state)

    def build_trunk(self, specs: Specs, inputs: tuple[int, ...]) -> None:
        """Makes `standardise`, for flat states, and the `trunk` from such inputs to latents."""
        # No limit: clipping would give all positions beyond it one latent.
        epsilon = 0.0 if specs.recorded_elsewhere else 1e-4  # which suits a simulator's units only
        self.standardise = Normaliser(math.prod(specs.state), torch.inf, epsilon)
        if specs.dtype == "float64":  # states lie far from their origin
            self.standardise.mean = self.standardise.mean.double()
        if self.backbone is None:
            self.trunk = mlp(math.prod(inputs), self.hidden, self.latent_size)
        else:
            self.trunk = with_head(self.backbone, inputs, self.latent_size)
        self._trunk_shape = inputs if self.backbone else (math.prod(inputs),)

    def prepare(self, trajectories: TensorDict) -> None:
        if not hasattr(self, "standardise"):  # a subclass may build other networks
            return
        # Moments about a state of the data do not cancel, wherever its origin is.
        origin = states_of(trajectories[:1]).flatten().double()
        rows = max(1, _SUMMED_AT_ONCE // len(origin))
        for block in split(trajectories, validation=False).split(rows):
            self.standardise.update(states_of(block).flatten(1) - origin, pooled=False)
        self.standardise.mean += origin.to(self.standardise.mean)

    def datamodule(self, trajectories: TensorDict) -> PairData:
        return PairData(trajectories, self.batch_size, self.window, batches=self.steps)

    def standardised(self, state: Tensor) -> Tensor:
        """[..., values], from [..., *state]."""
        values = self.standardise(state.flatten(-len(self.specs.state)))
        return values.to(self.standardise.scale.dtype)

    def through_trunk(self, inputs: Tensor) -> Tensor:
        """[..., latent], from flat inputs. The trunk gets one batch of them in their own shape."""
        latents = self.trunk(inputs.reshape(-1, *self._trunk_shape))
        return latents.view(*inputs.shape[:-1], self.latent_size)

    def encode(self, state: Tensor) -> Tensor:
        """[..., latent], from [..., *state] values."""
        return self.through_trunk(self.standardised(state))

    def encode_goal(self, goal: Tensor) -> Tensor:
        """[..., latent], from [..., *goal] values."""
        if not self.specs.has_position:
            return self.encode(goal)
        usual = self.standardise.mean[: -goal.shape[-1]].expand(*goal.shape[:-1], -1)
        return self.encode(torch.cat([usual, goal], dim=-1))

    @property
    def in_keys(self) -> list[str]:
        """What `encode_task` reads."""
        return ["observation", *["achieved_goal"] * self.specs.has_position, "desired_goal"]

    def _state(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Any contact forces, which follow the values that it was trained on, are left out."""
        observation = inputs["observation"][..., : self.specs.observation[-1]]
        if not self.specs.has_position:
            return observation
        return states_of({"observation": observation, "achieved_goal": inputs["achieved_goal"]})

    def encode_task(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """[..., 3, latent]: the state, the goal that it achieves, and the goal that is desired."""
        latent, position = self.encode(self._state(inputs)), inputs.get("achieved_goal", None)
        achieved = latent if position is None else self.encode_goal(position)
        return torch.stack([latent, achieved, self.encode_goal(inputs["desired_goal"])], dim=-2)

    @torch.no_grad()
    def encode_rows(self, trajectories: TensorDict, as_goals: bool = False) -> Tensor:
        """[rows, latent]: the states, or the goals that they achieve, in bounded memory."""
        encode, read = (self.encode_goal, goals_as_seen) if as_goals else (self.encode, states_of)
        rows = _ENCODED_AT_ONCE // math.prod(self.specs.state)
        return in_blocks(lambda block: encode(read(block)), trajectories, rows)


class Encoder(BaseEncoder):
    """z = φ(p, xy, m) on the unit sphere, where m = 1 hides the proprioception p.

    Where states have no position, nothing is hidden, and a goal is encoded as a state is.
    """

    waves: Whole = 0
    """Random Fourier features of the position, as more inputs. They let z jump at a wall."""
    wavelength: Auto[Positive] = AUTO
    """Their typical wavelength, in goal space. `auto` is 6 m."""
    head_hidden: Widths = (128,)
    """Hidden layers of the two dynamics heads."""
    decoder_hidden: tuple[Count, ...] = (128,)
    """Hidden layers of the decoder. With none, the state is a linear function of the latent."""
    mask_probability: Fraction = 0.3
    """The chance that a state in a contrastive pair shows its position only."""
    temperature: Positive = 0.1
    """The temperature of InfoNCE."""
    contrastive_weight: Weight = 1.0
    """The weight of InfoNCE (eq. 2)."""
    forward_weight: Auto[Weight] = AUTO
    """The weight of the forward-dynamics loss (eq. 3). `auto` is 0.5 if the data has actions."""
    inverse_weight: Auto[Weight] = AUTO
    """That of the inverse-dynamics loss, a sum over an action's values. `auto`: 0.125 or 0."""
    reconstruction_weight: Weight = 0.05
    """The weight of the reconstruction loss, a sum over the state's values."""
    alignment_weight: Weight = 0.1
    """The weight of the loss that ties a state's latent to its position's."""
    position_weight: Weight = 0.0
    """The weight of the loss that decodes the position from whole and masked latents alike."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        weights = {"forward_weight": 0.5, "inverse_weight": 0.125}
        weights = {name: weight * specs.has_actions for name, weight in weights.items()}
        return weights | {"wavelength": 6.0 * specs.scale}

    def build(self, specs: Specs) -> None:
        state, latent = math.prod(specs.state), self.latent_size
        self._position = specs.goal[0] * specs.has_position  # the last values of a state
        self.build_trunk(specs, (state + 1 + self.waves,) if self._position else specs.state)
        self.forward_head = mlp(latent + specs.action, self.head_hidden, latent)
        self.inverse_head = mlp(2 * latent, self.head_hidden, specs.action)
        self.decoder = mlp(latent, self.decoder_hidden, state)
        if self.waves and self._position:
            self.fourier = FourierFeatures(self._position, self.waves, self.wavelength)

    def forward(self, state: Tensor, masked: Tensor) -> Tensor:
        """Latents of [..., *state] values. `masked` is boolean, and broadcasts to [..., 1]."""
        values, size = self.standardised(state), self._position
        if size:
            flag = masked.expand(*state.shape[:-1], 1)
            inputs = [values[..., :-size].masked_fill(flag, 0), values[..., -size:], flag]
            inputs += [self.fourier(state[..., -size:])] if self.waves else []
            values = torch.cat(inputs, dim=-1)
        return F.normalize(self.through_trunk(values), dim=-1)

    def encode(self, state: Tensor) -> Tensor:
        return self(state, state.new_zeros((), dtype=torch.bool))

    def encode_goal(self, goal: Tensor) -> Tensor:
        state = F.pad(goal, (self.specs.state[0] - self._position, 0)) if self._position else goal
        return self(state, goal.new_ones((), dtype=torch.bool))

    def encode_task(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if not self._position:
            return super().encode_task(inputs)
        state = self._state(inputs)  # all three in one pass
        goal = F.pad(inputs["desired_goal"], (state.shape[-1] - self._position, 0))
        masked = torch.arange(3, device=state.device)[:, None] > 0
        return self(torch.stack([state, state, goal], dim=-2), masked)

    def decode(self, latent: Tensor) -> Tensor:
        """[..., values]: the flat state that a latent stands for."""
        return self.standardise.undo(self.decoder(latent))

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        state, action = batch["state"], batch["action"]
        masked = torch.rand(len(state), 2, device=state.device) < self.mask_probability
        mask_anchor, mask_positive = masked.split(1, dim=-1)
        hidden = torch.ones_like(mask_anchor)
        z, z_goal, z_next, z_positive = self(  # one pass over all four
            torch.stack([state, state, batch["next_state"], batch["later_state"]]),
            torch.stack([~hidden, hidden, ~hidden, mask_positive]),
        )
        z_anchor = torch.where(mask_anchor, z_goal, z)
        predicted_next = self.forward_head(torch.cat([z, action], dim=-1))
        predicted_action = self.inverse_head(torch.cat([z, z_next], dim=-1))
        decoded, truth = self.decoder(z), self.standardised(state)
        terms = {
            "contrastive": info_nce(z_anchor, z_positive, self.temperature),
            # Eq. 3
            "forward": squared_distance(predicted_next, z_next.detach()),
            "inverse": squared_distance(predicted_action, action),
            "reconstruction": squared_distance(decoded, truth),
            "alignment": squared_distance(z, z_goal),
        }
        if self.position_weight and (size := self._position):
            both = torch.stack([decoded, self.decoder(z_goal)])
            terms["position"] = squared_distance(both[..., -size:], truth[..., -size:])
        weighted = [getattr(self, f"{name}_weight") * term for name, term in terms.items()]
        return {"loss": torch.stack(weighted).sum(), **terms}

    def on_validation_epoch_end(self) -> None:
        self._log_probe("val")

    def on_test_epoch_end(self) -> None:
        self._log_probe("test")

    def _log_probe(self, prefix: str) -> None:
        """The probe is fitted on training episodes, and scored on held-out ones."""
        data, size = self.trainer.datamodule, self._position  # type: ignore[attr-defined]
        if not (size and isinstance(data, PairData)):
            return
        parts = (split(data.trajectories, validation) for validation in (False, True))
        seen, held = (states_of(p[:: 1 + len(p) // _PROBE_ROWS]).to(self.device) for p in parts)
        r2 = linear_probe(self.encode(seen), seen, self.encode(held), held)
        self.log(f"{prefix}/probe_r2_proprioception", r2[:-size].mean(), sync_dist=True)
        self.log(f"{prefix}/probe_r2_position", r2[-size:].mean(), sync_dist=True, prog_bar=True)
