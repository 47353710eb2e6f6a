import pytest
import torch
from scipy.stats import norm
from tensordict import TensorDict

from mirage_tl.envs.specs import Specs
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.models.forward import ForwardModel
from mirage_tl.models.inverse import InverseModel, PathData, RouteData, masked_mse
from mirage_tl.models.networks import EnsembleMLP
from mirage_tl.runs.run import Run

SIZES = {"specs": Specs(observation=(3,), goal=(2,), action=2), "encoder_latent_size": 2}


def train(model, draw, steps):
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        model.losses(draw())["loss"].backward()
        optimiser.step()


def test_ensemble_members_are_separate_perceptrons():
    ensemble, x = EnsembleMLP(3, 4, [5], 2), torch.randn(3, 6, 4)
    (w0, w1), (b0, b1) = ensemble.weights, [bias.data.normal_() for bias in ensemble.biases]
    for m in range(3):
        expected = torch.nn.functional.silu(x[m] @ w0[m] + b0[m]) @ w1[m] + b1[m]
        torch.testing.assert_close(ensemble(x)[m], expected)


@torch.no_grad()
def test_the_forward_loss_is_equation_5():
    model = ForwardModel(members=2, horizon=3, decay=0.5).initialise(**SIZES)
    latents, actions = 0.1 * torch.randn(4, 4, 2), torch.randn(4, 3, 2)
    expected, mean = 0, latents[:, 0].expand(2, -1, -1)
    for h in range(3):
        mean, std = model(mean, actions[:, h].expand(2, -1, -1))
        expected -= 0.5**h * norm.logpdf(latents[:, h + 1], mean, std).sum() / (2 * 4)
    loss = model.losses(TensorDict(latents=latents, actions=actions))["loss"]
    assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_the_forward_model_learns_a_mean_and_a_spread():
    model = ForwardModel(members=2, horizon=1, hidden=[32]).initialise(**SIZES)

    def draw():
        start, action = torch.rand(256, 1, 2), 2 * torch.rand(256, 1, 2) - 1
        end = start + 0.1 * action + torch.tensor([0.01, 0.05]) * torch.randn(256, 1, 2)
        return TensorDict(latents=torch.cat([start, end], 1), actions=action)

    train(model, draw, 300)
    mean, std = model.unroll(torch.tensor([[0.5, 0.5]]), torch.tensor([[[0.8, -0.5]]]))
    assert mean.mean(0).flatten().tolist() == pytest.approx([0.58, 0.45], abs=0.015)
    assert std.mean(0).flatten().tolist() == pytest.approx([0.01, 0.05], rel=0.3)


def test_masked_mse_by_hand():
    prediction = torch.tensor([[[1.0, 3], [9, 9]], [[2, 2], [0, 4]]])
    mask = torch.tensor([[True, False], [True, True]])
    assert masked_mse(prediction, torch.zeros(2, 2, 2), mask).item() == pytest.approx(
        (5 + 4 + 8) / 3
    )
    assert masked_mse(prediction, torch.zeros(2, 2, 2), mask & False) == 0


def straight_routes():
    """1 to 4 steps of 0.1, in a random direction."""
    steps, start = torch.randint(1, 5, (128,)), torch.rand(128, 1, 2) - 0.5
    direction = torch.nn.functional.normalize(torch.randn(128, 1, 2), dim=-1)
    points = start + 0.1 * direction * torch.arange(5).minimum(steps[:, None])[..., None]
    actions, known = direction.expand(-1, 4, -1), torch.ones(128, 4, dtype=torch.bool)
    return TensorDict(
        latents=points, positions=points, actions=actions, has_action=known, steps=steps
    )


def test_the_inverse_model_learns_the_waypoints_and_when_they_end():
    model = InverseModel(horizon=4, hidden=[64, 64]).initialise(**SIZES)
    train(model, straight_routes, 800)
    start, target = torch.tensor([[0.0, 0]]), torch.tensor([[0.3, 0]])
    expected = torch.tensor([[[0.1, 0], [0.2, 0], [0.3, 0], [0.3, 0]]])
    torch.testing.assert_close(model.imagine(start, target), expected, atol=0.03, rtol=0)
    heads = model(start, target)
    assert heads["rewards"].flatten()[:3].argmax() == 2
    assert heads["distances"].flatten()[:3].tolist() == pytest.approx([0.2, 0.1, 0], abs=0.05)
    assert heads["actions"][0, 0].tolist() == pytest.approx([1, 0], abs=0.25)


def test_padding_and_unknown_actions_never_reach_the_inverse_loss():
    model, batch = InverseModel(horizon=4).initialise(**SIZES), straight_routes()
    batch["has_action"][:, 0] = False
    before = model.losses(batch)["loss"]
    ignored = (torch.arange(1, 5) > batch["steps"][:, None]) | ~batch["has_action"]
    batch["actions"] = batch["actions"].masked_fill(ignored[..., None], 1e6)
    assert model.losses(batch)["loss"] == before


def test_path_batches_are_shortest_paths(tiny_run):
    graph = Run.open(tiny_run).get("graph")
    batch = PathData(graph).sampler(False, "cpu")()
    route = nearest(batch["positions"], graph.pos)
    weight = torch.full((graph.num_nodes,) * 2, torch.inf).fill_diagonal_(0)
    weight[*graph.edge_index] = graph.edge_weight
    cost, _ = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)
    torch.testing.assert_close(
        weight[route[:, :-1], route[:, 1:]].sum(1), cost[route[:, -1], route[:, 0]]
    )
    assert batch["steps"].min() >= 1


def test_trajectory_batches_are_windows_of_one_episode(tiny_run):
    run = Run.open(tiny_run)
    data = run.get("trajectories")
    batch = RouteData(data, run.get("encoder")).sampler(False, "cpu")()
    rows = (batch["positions"][:, :, None] == data["achieved_goal"]).all(-1).byte().argmax(-1)
    assert torch.equal(data["episode"][rows[:, 0]], data["episode"][rows[:, -1]])
    assert torch.equal(rows.diff(dim=1), batch["has_action"].long())
    assert torch.equal(batch["actions"][:, 0], data["action"][rows[:, 0]])


def test_no_route_for_validation_is_one_that_training_draws(tiny_run):
    graph = Run.open(tiny_run).get("graph")
    data = PathData(graph, batch_size=20_000)

    def ends(validation):
        batch = data.sampler(validation, "cpu")()
        assert len(batch) == 20_000
        return set(map(frozenset, nearest(batch["positions"][:, [0, -1]], graph.pos).tolist()))

    held_out, trained = ends(True), ends(False)
    assert not held_out & trained
    assert 0 < len(held_out) < len(trained) / 5
