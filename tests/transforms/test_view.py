import torch

from mirage_tl.transforms.view import Sensor, View


def look(position, seed=0, **settings):
    return Sensor(View(size=64, **settings), 2, seed)(position)


def test_the_map_is_the_same_in_every_run_and_only_the_noise_follows_the_seed():
    position = 8 * torch.rand(500, 2)
    clean = look(position, seed=1, noise=0, nuisance=0)
    assert torch.equal(clean, look(position, seed=2, noise=0, nuisance=0))
    noisy = look(position, seed=1, nuisance=0)
    assert 0.29 < (noisy - clean).std() < 0.31
    assert not torch.equal(noisy, look(position, seed=2, nuisance=0))


def test_a_small_nuisance_moves_a_view_in_four_directions_only():
    views = look(torch.zeros(500, 2), noise=0, nuisance=1e-2)
    strengths = torch.linalg.svdvals(views - views.mean(0))
    assert strengths[4] < 0.02 * strengths[3]
