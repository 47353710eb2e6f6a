import pytest
import torch
from tensordict import TensorDict

from mirage_tl.envs.robots import Robot
from mirage_tl.envs.specs import Specs
from mirage_tl.models.muon import Muon, orthogonalise
from mirage_tl.models.ppo import PPO
from mirage_tl.models.remedies import Imitation, Novelty


def built(**settings):
    """An actor that sees an `observation` and a `subgoal` of one value each, and gives two."""
    robot = Robot()
    robot.specs = Specs(observation=(1,), goal=(1,), action=2)
    return PPO(frame="world", **settings).initialise(specs=robot.specs, robot=robot)


def standing(count):
    keys = "observation", "subgoal", "advantage", "value_target"
    return TensorDict({key: torch.zeros(count, 1) for key in keys}, [count])


def advantages(ending):
    """Three steps with V(s) = s, reward 1 and γ = λ = 1/2. The second has the `ending` flags."""
    ppo = built(gamma=0.5, gae_lambda=0.5)
    ppo.value.forward = lambda observation, subgoal: observation

    def row(*values):
        return torch.tensor(values).view(1, 3, 1)

    flags = {key: row(False, key in ending, False) for key in ("done", "terminated", "diverged")}
    rollout = {
        "observation": row(2.0, 4, 6),
        "subgoal": row(0.0, 0, 0),
        "action": row(0.0, 0, 0),
        "action_log_prob": torch.zeros(1, 3),
        "next": {
            "observation": row(4.0, 20 if ending else 6, 18),
            "subgoal": row(0.0, 0, 0),
            "reward": row(1.0, 1, 1),
            **flags,
        },
    }
    steps = ppo.with_advantages(TensorDict(rollout, [1, 3]))
    torch.testing.assert_close(steps["value_target"], steps["advantage"] + steps["observation"])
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
    ppo, state = built(noise=0.3), standing(4000) + 1
    mean = ppo.actor()(state.copy())["action"]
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


def test_imitation_is_the_kl_to_the_teacher_and_fades(monkeypatch):
    ppo, steps = built(noise=0.5), standing(2)
    ppo.additions["imitation"] = Imitation(weight=3, share=0.5)
    ppo.configure_optimizers()
    steps.update({"action": torch.zeros(2, 2), "action_log_prob": torch.zeros(2)})
    steps["taught"] = torch.tensor([[1.0, 0], [1, -1]])  # the actor's mean is 0: KL = 2 and 4

    monkeypatch.setattr(PPO, "progress", 0.25)
    assert ppo.minibatch_losses(steps.copy())["loss_imitation"].item() == pytest.approx(3 * 3 / 2)
    assert sorted(rate() for rate in ppo.base_rates.values()) == pytest.approx([6e-4, 7e-3 * 4])
    monkeypatch.setattr(PPO, "progress", 0.75)
    assert "loss_imitation" not in ppo.minibatch_losses(steps.copy())
    assert sorted(rate() for rate in ppo.base_rates.values()) == pytest.approx([6e-4, 7e-3])


def test_novelty_is_higher_where_the_predictor_has_not_been():
    def rollout(states):
        return TensorDict({"next": {"observation": states}}, [len(states)])

    specs = Specs(observation=(3,), goal=(3,), action=1, has_position=False)
    novelty, familiar = Novelty().build(specs), torch.randn(512, 3)
    novelty.reward(rollout(familiar))
    optimiser = torch.optim.Adam(novelty.predictor.parameters(), 1e-2)
    for _ in range(150):
        optimiser.zero_grad()
        novelty(familiar).mean().backward()
        optimiser.step()
    bonus = novelty.reward(rollout(torch.cat([familiar, 4 + torch.randn(8, 3)])))
    assert bonus.std().item() == pytest.approx(1, rel=1e-3)
    assert bonus[512:].mean() > 10 * bonus[:512].mean()


def test_learned_noise_gets_a_gradient_and_adam_can_train_alone():
    ppo = built(learned_noise=True, noise=1, muon_learning_rate=None)
    (adam,) = ppo.configure_optimizers()
    assert set(adam.param_groups[0]["params"]) == set(ppo.parameters())
    steps = standing(1).set("action", torch.tensor([[2.0, 0]]))
    steps["action_log_prob"] = torch.distributions.Normal(0, 1).log_prob(steps["action"]).sum(-1)
    steps["advantage"] = torch.ones(1, 1)
    ppo.minibatch_losses(steps)["loss_objective"].backward()
    assert ppo.log_noise.grad.tolist() == pytest.approx([1 - 2**2, 1])  # -∂ log π / ∂ log σ
