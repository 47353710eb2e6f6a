"""The layers that the models share."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from tensordict.nn import InteractionType, TensorDictModuleBase
from torch import Tensor, distributed, nn
from torchrl.modules import IndependentNormal, ProbabilisticActor

from mirage_tl.errors import InputError

_CONSTANT = 1e-14  # the variance below which a value's changes are rounding errors


def has_bfloat16() -> bool:
    """Whether this CPU has instructions for it. Without them it is many times slower."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16", False))


class Gate(nn.Module):
    """SiLU(a) · b, for the two halves of its input."""

    def forward(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        return nn.functional.silu(a) * b


def mlp(
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    gated: bool = False,
    activation: type[nn.Module] = nn.SiLU,
) -> nn.Sequential:
    widths = [inputs, *hidden]
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [
            nn.Linear(before, after * (2 if gated else 1)),
            Gate() if gated else activation(),
        ]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def with_head(backbone: nn.Module, shape: Sequence[int], outputs: int) -> nn.Sequential:
    """A user's network from [batch, *shape] inputs to [batch, features], and then a linear layer.

    One pass measures the features, and gives any lazy layers their sizes.
    """
    wanted = f"a network must map [batch, {', '.join(map(str, shape))}] inputs to [batch, features]"
    try:
        with torch.no_grad():
            features = backbone.eval()(torch.zeros(2, *shape))
    except RuntimeError as error:
        raise InputError(f"{wanted}: {error}") from None
    if features.ndim != 2:
        raise InputError(f"{wanted}, not to {list(features.shape)}: end it with nn.Flatten()")
    return nn.Sequential(backbone.train(), nn.Linear(features.shape[-1], outputs))


def gaussian(parameters: TensorDictModuleBase) -> ProbabilisticActor:
    """An actor that samples around the `loc` and `scale` that a module gives."""
    return ProbabilisticActor(
        parameters,
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
        default_interaction_type=InteractionType.RANDOM,
    )


class FourierFeatures(nn.Module):
    """Random Fourier features: sin(x·k + φ), for fixed Gaussian k and uniform φ."""

    wave_numbers: Tensor
    phases: Tensor

    def __init__(self, inputs: int, count: int, wavelength: float) -> None:
        super().__init__()
        deviation = 2 * math.pi / wavelength / math.sqrt(inputs)
        self.register_buffer("wave_numbers", deviation * torch.randn(inputs, count))
        self.register_buffer("phases", 2 * math.pi * torch.rand(count))

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.wave_numbers.to(x.dtype) + self.phases).sin().to(self.phases.dtype)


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
    """Standardises by the mean and variance of all that `update` has seen.

    Args:
        size: The number of values.
        limit: Results are clipped to this many deviations.
        epsilon: Added to each variance. With 0, the values' units make no difference.
    """

    moments: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, size: int, limit: float = 10.0, epsilon: float = 1e-4) -> None:
        super().__init__()
        self.limit, self.epsilon = limit, epsilon
        self.register_buffer("moments", torch.zeros(3, size, dtype=torch.float64))  # Σ1, Σx, Σx²
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    @torch.no_grad()
    def update(self, x: Tensor, pooled: bool = True) -> None:
        """Adds [..., size] values and, if `pooled`, those that the other ranks are adding."""
        x = x.flatten(end_dim=-2).double()
        moments = torch.stack([x.new_full(x.shape[1:], len(x)), x.sum(0), x.square().sum(0)])
        if pooled and distributed.is_initialized():
            distributed.all_reduce(moments)
        self.moments += moments
        _, mean, mean_square = self.moments / self.moments[0]
        self.mean.copy_(mean)
        variance = mean_square - mean**2 + self.epsilon
        self.scale.copy_(variance.rsqrt().where(variance > _CONSTANT, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) * self.scale
        return x if self.limit == math.inf else x.clamp(-self.limit, self.limit)

    def undo(self, standardised: Tensor) -> Tensor:
        return standardised / self.scale + self.mean


class PolicyNetwork(nn.Module):
    """A network on its inputs, joined and normalised. Its own layers start orthogonal.

    Args:
        normaliser: For the joined inputs.
        hidden: The widths of a perceptron's hidden layers, or a user's network in their place.
        outputs: The width of the last, linear layer.
        gain: The size of that layer's first weights.
        scale: The outputs are multiplied by this.
        gated: Whether the hidden layers are bilinear.
    """

    def __init__(
        self,
        normaliser: Normaliser,
        hidden: Sequence[int] | nn.Module,
        outputs: int,
        gain: float = 1.0,
        scale: float = 1.0,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.normaliser, self.scale = normaliser, scale
        if isinstance(hidden, nn.Module):
            self.layers = with_head(hidden, normaliser.mean.shape, outputs)
        else:
            self.layers = mlp(len(normaliser.mean), hidden, outputs, gated)
        *inner, last = (layer for layer in self.layers if isinstance(layer, nn.Linear))
        for layer in (*inner, last):
            nn.init.orthogonal_(layer.weight, gain if layer is last else math.sqrt(2))
            nn.init.zeros_(layer.bias)
        linear = (layer for layer in self.layers[:-1].modules() if isinstance(layer, nn.Linear))
        self.hidden_weights = [layer.weight for layer in linear if layer.weight.requires_grad]

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, dim=-1) if len(inputs) > 1 else inputs[0]
        return self.scale * self.layers(self.normaliser(x))
