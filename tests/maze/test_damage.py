import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from mirage_tl.data.trajectories import keep_steps
from mirage_tl.errors import InputError
from mirage_tl.maze.damage import Damage
from mirage_tl.maze.grid import Maze

U = Maze.of("umaze")


def numbered(episode):
    row = torch.arange(1.0, len(episode) + 1)[:, None]
    return TensorDict(
        achieved_goal=row, action=row, episode=torch.tensor(episode)
    ).auto_batch_size_(1)


def steps(data):
    """[n, 2, width]: the positions before and after each step."""
    position, joined = data["achieved_goal"], data["episode"].diff() == 0
    return torch.stack([position[:-1], position[1:]], dim=1)[joined]


def test_a_missing_step_ends_an_episode():
    left = keep_steps(numbered([0, 0, 0, 0, 0, 1, 1]), torch.tensor([1, 0, 0, 1, 1, 1, 1]).bool())
    assert left["achieved_goal"][:, 0].tolist() == [1, 2, 4, 5, 6, 7]
    assert left["action"][:, 0].tolist() == [1, 0, 4, 0, 6, 0]
    assert left["episode"].tolist() == [0, 0, 1, 1, 2, 2]


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=30))
def test_exactly_the_kept_steps_are_left(rows):
    starts, kept = torch.tensor(rows).T
    data = numbered(starts.cumsum(0).tolist())
    wanted = [step for step in steps(data).tolist() if kept[int(step[0][0]) - 1]]
    assert steps(keep_steps(data, kept)).tolist() == wanted


def test_three_bands_cut_the_three_corridors_of_the_u():
    found = np.concatenate(Damage(width=6).boxes(U, np.random.default_rng(3)), axis=1)
    assert sorted(found.tolist()) == [[0, -4, 3, 2], [0, 4, 3, 2], [4, 0, 2, 3]]


@pytest.mark.parametrize("width", [0.5, 2])
def test_no_step_touches_or_jumps_a_band(wandering, width):
    left = steps(Damage(kind="bands", width=width)(wandering, U, 0))
    x, y = left.unbind(-1)
    assert len(left) > len(wandering) / 2
    assert ((x.amin(1) > width / 2) | (x.amax(1) < -width / 2)).all()
    assert ((y.amin(1) > width / 2) | (y.amax(1) < -width / 2)).all()


def test_one_way_data_runs_away_from_the_first_cell(wandering):
    start, end = steps(Damage(kind="one_way")(wandering, U, 0)).unbind(1)
    (x, y), (dx, dy) = start.T, (end - start).T
    for onward in (dx[(y > 2) & (x < 2)], -dy[y.abs() < 2], -dx[(y < -2) & (x < 2)]):
        assert (onward < 0).sum() < 0.1 * (onward > 0).sum()


def test_random_damage_removes_its_share(wandering):
    left = Damage(kind="random", share=0.7)(wandering, U, 0)
    assert len(steps(left)) / len(steps(wandering)) == pytest.approx(0.3, abs=0.03)


def test_more_bands_than_corridors_are_refused():
    with pytest.raises(InputError, match="bands is 4, but this maze has 3"):
        Damage(kind="bands", bands=4).check(U)
