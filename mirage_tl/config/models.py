"""The settings of the encoder and the world models."""

from typing import Annotated, Literal

from pydantic import Field

from mirage_tl.settings import (
    Count,
    Fraction,
    Positive,
    Section,
    Weight,
    Whole,
    Widths,
)


class TrainingConfig(Section):
    steps: Count = 1000
    """Optimiser steps."""
    batch_size: Count = 256
    """Samples in each optimiser step, per device."""
    learning_rate: Positive = 2e-3
    """Adam's, at the start."""
    final_learning_rate_ratio: Fraction = 0.03
    """The learning rate falls linearly to this share of its first value."""
    hidden: Widths = [128, 128]
    """Widths of the hidden layers."""


class EncoderConfig(TrainingConfig):
    steps: Whole = 2000
    """Optimiser steps. With none, the encoder is an untrained control."""
    latent_size: Count = 32
    """Dimensions of the latent."""
    waves: Whole = 0
    """Random sine waves of the position, as further inputs. They let the latent jump at a wall."""
    wavelength: Positive = 6.0
    """Their typical wavelength, in the units of goal space."""
    head_hidden: Widths = [128]
    """Hidden layers of the two dynamics heads."""
    decoder_hidden: list[Count] = [128]
    """Hidden layers of the decoder. With none, the state is a linear function of the latent."""
    mask_probability: Fraction = 0.3
    """The chance that a state in a contrastive pair shows its position only."""
    window: Count = 32
    """A positive pair lies at most this many steps apart."""
    temperature: Positive = 0.1
    """Of InfoNCE."""
    contrastive_weight: Weight = 1.0
    """Of InfoNCE (eq. 2)."""
    forward_weight: Weight = 0.5
    """Of the forward-dynamics loss (eq. 3)."""
    inverse_weight: Weight = 0.125
    """Of the inverse-dynamics loss, a sum over the action's values."""
    reconstruction_weight: Weight = 0.05
    """Of the reconstruction loss, a sum over the state's values."""
    alignment_weight: Weight = 0.1
    """Of the loss that ties a state's latent to its position's."""
    position_weight: Weight = 0.0
    """Of the loss that decodes the position from whole and masked latents alike."""


class ForwardConfig(TrainingConfig):
    steps: Count = 1000
    batch_size: Count = 128
    members: Count = 5
    """Networks in the ensemble."""
    horizon: Count = 3
    """Steps unrolled in training (H in eq. 5)."""
    decay: Fraction = 0.5
    """The weight of each unrolled step against the one before (ρ)."""


class InverseConfig(TrainingConfig):
    horizon: Count = 10
    """The most steps that one prediction spans."""
    source: Literal["paths", "trajectories"] = "paths"
    """Learn from the graph's shortest paths, or from windows of the data."""


class StridesConfig(TrainingConfig):
    steps: Count = 600
    """Optimiser steps. By default at least 23 for each floor cell."""
    batch_size: Count = 1024
    learning_rate: Positive = 1e-2
    hidden: Widths = [32, 32]
    members: Annotated[Count, Field(ge=2)] = 5
    """Networks in the forward ensemble. Each learns from its own half of the data."""
    length: Positive = 0.6
    """Of a typical stride, in metres. A bridge has a new node at each."""
