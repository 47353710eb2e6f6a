import pytest
import torch
from tensordict import TensorDict

from mirage_tl.config import PolicyConfig
from mirage_tl.models.muon import Muon, orthogonalise
from mirage_tl.models.ppo import PPO


def advantages(ending):
    """Three steps with V(s) = s, reward 1 and γ = λ = 1/2. The second has the `ending` flags."""
    ppo = PPO(PolicyConfig(gamma=0.5, gae_lambda=0.5), {"body_state": 1, "action": 1})
    ppo.value = torch.nn.Identity()

    def row(*values):
        return torch.tensor(values).view(1, 3, 1)

    flags = {key: row(False, key in ending, False) for key in ("done", "terminated", "diverged")}
    rollout = {
        "body_state": row(2.0, 4, 6),
        "action": row(0.0, 0, 0),
        "action_log_prob": torch.zeros(1, 3),
        "next": {
            "body_state": row(4.0, 20 if ending else 6, 18),
            "reward": row(1.0, 1, 1),
            **flags,
        },
    }
    steps = ppo.with_advantages(TensorDict(rollout, [1, 3]))
    torch.testing.assert_close(steps["value_target"], steps["advantage"] + steps["body_state"])
    return steps["advantage"].flatten().tolist()


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ((), [1 + 1 / 4, 0 + 4 / 4, 4]),  # δ = 1, 0, 4
        (("done",), [1 + 7 / 4, 7, 4]),  # a time limit: δ = 1 + 20/2 - 4, from the final state
        (("done", "terminated"), [1 - 3 / 4, -3, 4]),  # a fall: δ = 1 - 4
        (("done", "diverged"), [1, 4]),  # the step is gone, and leaves no trace in the one before
    ],
)
def test_advantages_by_hand(ending, expected):
    assert advantages(ending) == pytest.approx(expected)


def test_the_stochastic_actor_is_a_gaussian_around_the_deterministic_one():
    ppo = PPO(PolicyConfig(noise=0.3), {"body_state": 4, "action": 2})
    state = TensorDict(body_state=torch.randn(4).expand(4000, -1), batch_size=[4000])
    mean = ppo.deterministic_actor()(state.copy())["action"]
    sampled = ppo.stochastic_actor()(state)
    assert (sampled["action"] - mean).std().item() == pytest.approx(0.3, rel=0.05)
    expected = torch.distributions.Normal(mean, 0.3).log_prob(sampled["action"]).sum(-1)
    torch.testing.assert_close(sampled["action_log_prob"], expected)


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_orthogonalise_keeps_singular_vectors_and_levels_singular_values(shape):
    matrices = torch.randn(3, *shape) * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    core = u.mT @ orthogonalise(matrices) @ vh.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-3, rtol=0)
    assert values.min() > 0.65
    assert values.max() < 1.25


def test_muon_agrees_with_torchs_to_bfloat16_precision():
    ours, theirs = ([torch.nn.Parameter(torch.zeros(6, 12)) for _ in range(2)] for _ in range(2))
    optimisers = Muon(ours, lr=0.1), torch.optim.Muon(theirs, 0.1, weight_decay=0, momentum=0.9)
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)
    assert ours[0].abs().max() > 0.1
