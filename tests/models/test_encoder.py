import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import nn

from mirage_tl.envs.specs import Specs
from mirage_tl.errors import InputError
from mirage_tl.models.encoder import Encoder, info_nce, linear_probe
from mirage_tl.models.networks import Normaliser

SPECS = Specs(observation=(3,), goal=(2,), action=2)
SHOWN, MASKED = torch.tensor(False), torch.tensor(True)


def built(specs=SPECS, **settings):
    encoder = Encoder(**settings)
    encoder.resolve(encoder.defaults(specs)).construct({"specs": specs})
    return encoder


def test_info_nce_by_hand():
    # The logits are [[2, 2], [0, 0]]: both rows are ties, and the columns favour row 0.
    anchors, positives = torch.eye(2), torch.tensor([[1.0, 0], [1, 0]])
    expected = (2 * math.log(2) + math.log(1 + math.exp(-2)) + math.log(1 + math.exp(2))) / 4
    assert info_nce(anchors, positives, 0.5).item() == pytest.approx(expected)


def test_a_masked_state_is_its_goal_and_all_latents_have_unit_norm():
    encoder, state = built(), torch.randn(7, 5)
    encoder.standardise.update(3 + torch.randn(50, 5))
    other = torch.cat([torch.randn(7, 3), state[:, 3:]], dim=1)
    torch.testing.assert_close(encoder(state, MASKED), encoder(other, MASKED))
    assert not torch.allclose(encoder(state, SHOWN), encoder(other, SHOWN))
    assert not torch.allclose(encoder(state, MASKED), encoder(state + 1, MASKED))
    torch.testing.assert_close(encoder(state, SHOWN).norm(dim=-1), torch.ones(7))


def test_the_fused_loss_and_its_gradient_are_the_papers_equations():
    encoder = built(
        contrastive_weight=2,
        forward_weight=3,
        inverse_weight=5,
        reconstruction_weight=7,
        alignment_weight=11,
    )
    encoder.standardise.update(2 + 3 * torch.randn(50, 5))
    state, after, positive = torch.randn(3, 16, 5)
    action = torch.randn(16, 2)
    with torch.random.fork_rng(devices=[]):  # as `losses` will draw them
        masked = torch.rand(16, 2) < encoder.mask_probability

    def norm2(difference):
        return torch.linalg.vector_norm(difference, dim=1).pow(2).mean()

    z, z_next = encoder(state, SHOWN), encoder(after, SHOWN)
    logits = encoder(state, masked[:, :1]) @ encoder(positive, masked[:, 1:]).T / 0.1
    labels = torch.arange(16)
    expected = (
        2 * (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
        + 3 * norm2(encoder.forward_head(torch.cat([z, action], 1)) - z_next.detach())
        + 5 * norm2(encoder.inverse_head(torch.cat([z, z_next], 1)) - action)
        + 7 * norm2(encoder.decoder(z) - encoder.standardise(state))
        + 11 * norm2(z - encoder(state, MASKED))
    )
    batch = TensorDict(state=state, next_state=after, later_state=positive, action=action)
    loss = encoder.losses(batch)["loss"]
    torch.testing.assert_close(loss, expected)
    weights = list(encoder.parameters())
    ours, theirs = (torch.autograd.grad(each, weights) for each in (loss, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_the_probe_recovers_what_is_linear_and_nothing_else():
    x = torch.randn(2000, 4)
    y = torch.stack([3 * x[:, 0] - x[:, 1] + 5, torch.randn(2000)], dim=1)
    r2 = linear_probe(x[:1000], y[:1000], x[1000:], y[1000:])
    assert r2.tolist() == pytest.approx([1, 0], abs=0.02)


@pytest.mark.parametrize(("unit", "origin"), [(1e-4, 0), (100, 0), (1, 5e6), (1e-5, 47)])
def test_recorded_states_have_the_same_latents_in_any_unit_and_origin(unit, origin):
    def latents(states):
        data = TensorDict(observation=states[:, :3], achieved_goal=states[:, 3:], batch_size=[400])
        data["episode"] = torch.arange(400) // 20
        torch.manual_seed(0)
        specs = Specs.of(data, recorded_elsewhere=True)
        encoder = Encoder().initialise(trajectories=data, specs=specs)
        return encoder.encode_rows(data), encoder.encode_rows(data, as_goals=True)

    states = torch.randn(400, 5, dtype=torch.float64).index_fill(1, torch.tensor(0), 0.3)
    torch.testing.assert_close(latents(unit * states + origin), latents(states.float()))


@pytest.mark.parametrize(
    ("backbone", "message"),
    [(nn.Conv2d(3, 4, 3), "end it with nn.Flatten"), (nn.Linear(5, 4), r"\[batch, 3, 8, 8\]")],
)
def test_a_backbone_that_does_not_fit_the_images_is_refused(backbone, message):
    images = Specs(observation=(3, 8, 8), goal=(3, 8, 8), action=2, has_position=False)
    with pytest.raises(InputError, match=message):
        built(images, backbone=backbone)


def test_the_normaliser_pools_its_batches():
    normaliser, x = Normaliser(3), 100 + 5 * torch.randn(90, 3)
    for batch in x.split([10, 80]):
        normaliser.update(batch)
    expected = (x.numpy() - x.numpy().mean(0)) / x.numpy().std(0)
    np.testing.assert_allclose(normaliser(x), expected, atol=1e-4)
