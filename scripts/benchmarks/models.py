"""Samples a second of the encoder and the world models under Lightning, beside a plain loop.

The plain loop has the same networks, batches and losses. It calls a network once for each use and
each member, takes torch's default Adam, and logs nothing.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch.distributions import Normal

from benchmarks.measure import batches_per_second, now, side_by_side
from mirage_tl.models import forward
from mirage_tl.models.encoder import Encoder, squared_distance
from mirage_tl.models.inverse import InverseModel
from mirage_tl.models.networks import mlp
from mirage_tl.parts.base import call
from mirage_tl.runs.config import load_config
from mirage_tl.runs.pipeline import run_pipeline

SIZES = {
    "default": {"steps": 200},
    "large": {"steps": 12, "hidden": [512, 512], "batch_size": 1024},
}
DATA = ["explorer.start_from=umaze", "explorer.steps=0", "collect.steps=100", "encoder.steps=200"]


def plain_encoder(encoder):
    def loss(batch):
        state, action = batch["state"], batch["action"]
        masked = torch.rand(len(state), 2, device=state.device) < encoder.mask_probability
        mask_anchor, mask_positive = masked.split(1, dim=-1)
        hidden = torch.ones_like(mask_anchor)
        z, z_goal = encoder(state, ~hidden), encoder(state, hidden)
        z_next = encoder(batch["next_state"], ~hidden)
        z_positive = encoder(batch["later_state"], mask_positive)
        logits = torch.where(mask_anchor, z_goal, z) @ z_positive.T / encoder.temperature
        own = torch.arange(len(z), device=z.device)
        predicted_next = encoder.forward_head(torch.cat([z, action], -1))
        predicted_action = encoder.inverse_head(torch.cat([z, z_next], -1))
        terms = {
            "contrastive": (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2,
            "forward": squared_distance(predicted_next, z_next.detach()),
            "inverse": squared_distance(predicted_action, action),
            "reconstruction": squared_distance(encoder.decoder(z), encoder.standardised(state)),
            "alignment": squared_distance(z, z_goal),
        }
        return sum(getattr(encoder, f"{name}_weight") * term for name, term in terms.items())

    return encoder, loss


@torch.no_grad()
def plain_forward(model):
    weights, biases = model.ensemble.weights, model.ensemble.biases
    shape = weights[0].shape[1], model.hidden, weights[-1].shape[2]
    members = torch.nn.ModuleList(mlp(*shape) for _ in range(model.members)).to(model.device)
    for number, member in enumerate(members):
        for layer, weight, bias in zip(member[::2], weights, biases, strict=True):
            layer.load_state_dict({"weight": weight[number].T, "bias": bias[number, 0]})

    def loss(batch):
        total = 0
        for member in members:
            mean = batch["latents"][:, 0]
            for ahead in range(model.horizon):
                inputs = torch.cat([mean * mean.shape[1] ** 0.5, batch["actions"][:, ahead]], -1)
                step, spread = member(inputs).chunk(2, dim=-1)
                mean = mean + forward._STEP_SCALE * step
                std = forward._MIN_STD + forward._STEP_SCALE * F.softplus(spread)
                fit = Normal(mean, std, validate_args=False).log_prob(
                    batch["latents"][:, ahead + 1]
                )
                total = total - model.decay**ahead * fit.sum(-1).mean()
        return total / len(members)

    return members, loss


def plain_inverse(model):
    """One network, used once: there is nothing to take apart."""
    return model, lambda batch: model.losses(batch)["loss"]


def in_plain_loop(module, plain, data):
    draw = data.sampler(False, module.device)
    (networks, loss), batch = plain(module), draw()
    with torch.random.fork_rng():  # so that both draw the same masks
        expected = module.losses(batch)["loss"]
    torch.testing.assert_close(loss(batch), expected, rtol=1e-3, atol=0)
    optimiser, steps = torch.optim.Adam(networks.parameters()), module.steps
    for step in range(steps):
        if step == steps // 6:
            start = now()
        optimiser.zero_grad()
        loss(draw()).backward()
        optimiser.step()
    return (steps - steps // 6) / (now() - start)


def rate(module_type, run, changes, device, plain=None, precision="32"):
    stage = module_type.stage
    module, inputs = module_type(**run.part(stage).arguments | changes), run.inputs(stage)
    data = call(module.initialise(**inputs).datamodule, inputs)
    if plain:
        batches = in_plain_loop(module.to(device), plain, data)
    else:
        batches = batches_per_second(module, data, device, run.folder, module.steps // 6, precision)
    return {"samples_per_second": batches * module.batch_size}


def has_bfloat16(device):
    """In hardware. A CPU that emulates it is 6 to 20 times slower than in float32."""
    return device == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)


def training(device):
    flags = [f"trainer.accelerator={device}", "trainer.enable_progress_bar=false"]
    plains = {Encoder: plain_encoder, forward.ForwardModel: plain_forward}
    with TemporaryDirectory() as folder:
        run = run_pipeline(load_config("umaze", DATA + flags), Path(folder), until="graph")
        for module_type, plain in (plains | {InverseModel: plain_inverse}).items():
            for size, changes in SIZES.items():
                changes = changes | ({"steps": 120} if device == "cuda" else {})
                timed = partial(rate, module_type, run, changes, device)
                contenders = {"plain loop": partial(timed, plain=plain), "Lightning": timed}
                if has_bfloat16(device):
                    contenders["Lightning, bf16"] = partial(timed, precision="bf16-mixed")
                rounds = 3 if device == "cpu" else 1
                yield f"{module_type.stage}, {size}", side_by_side(contenders, rounds)
