import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from mirage_tl.data.hindsight import HindsightReplay, mostly_moving


def episodes(lengths, first=0):
    """A state's position is its episode's number and its time."""
    rows = torch.tensor([[e, t] for e, n in enumerate(lengths, first) for t in range(n)]).float()
    values = dict.fromkeys(("observation", "achieved_goal", "action"), rows)
    values |= {"desired_goal": -torch.ones_like(rows), "episode": rows[:, 0].long() - first}
    return TensorDict(values, [len(rows)])


def replay(states, relabel=1.0):
    return HindsightReplay(states, relabel, horizon=3, device=torch.device("cpu"))


@given(st.lists(st.integers(2, 9), min_size=1, max_size=12))
def test_steps_and_goals_stay_in_their_episode_as_the_buffer_wraps(lengths):
    buffer = replay(17)
    for number, length in enumerate(lengths):
        buffer.add_episodes(episodes([length], number))
    steps = buffer.steps(300)
    now = steps["achieved_goal"]
    assert len(steps) > 200
    assert (steps["next", "achieved_goal"] - now == torch.tensor([0, 1])).all()
    other, ahead = (steps["desired_goal"] - now).T
    assert not other.any()
    assert set(ahead.tolist()) <= {1, 2, 3}

    oldest_first = episodes(lengths)["achieved_goal"][-17:]
    assert torch.equal(buffer.contents()["achieved_goal"], oldest_first)


def test_the_share_of_relabelled_goals_and_their_spread():
    buffer = replay(2000, relabel=0.75)
    buffer.add_episodes(episodes([1000]))
    steps = buffer.steps(20_000)
    ahead = (steps["desired_goal"] - steps["achieved_goal"])[:, 1].clamp(min=0).long()
    assert (ahead.bincount() / len(ahead)).tolist() == pytest.approx([0.25] * 4, abs=0.015)


def test_still_episodes_are_thinned_and_moving_ones_kept():
    kept = mostly_moving(episodes([2, 5] * 1000), distance=2, share=0.2)["episode"].unique()
    assert (kept % 2).sum() == 1000
    assert len(kept) - 1000 == pytest.approx(200, abs=40)
