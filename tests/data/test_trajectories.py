import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from mirage_tl import load_dataset, make_env
from mirage_tl.data.trajectories import WindowSampler, from_rollout, split, steps_left
from mirage_tl.errors import InputError


def test_a_rollout_is_cut_at_ends_and_loses_its_diverged_steps():
    # Environment 0 finishes at its second step, and 1 diverges at its third.
    def values(rows):
        return torch.tensor(rows)[..., None]

    now, after = (
        values([[0, 1, 10, 11], [20, 21, 22, 30]]),
        values([[1, 2, 11, 12], [21, 22, 22, 31]]),
    )
    outcome = {
        "observation": after,
        "achieved_goal": -after,
        "done": values([[0, 1, 0, 0], [0, 0, 1, 0]]).bool(),
        "diverged": values([[0, 0, 0, 0], [0, 0, 1, 0]]).bool(),
    }
    rollout = {"observation": now, "achieved_goal": -now, "action": now + 100, "next": outcome}
    rows = from_rollout(TensorDict(rollout, [2, 4]))

    assert rows["observation"][:, 0].tolist() == [0, 1, 2, 10, 11, 12, 20, 21, 22, 30, 31]
    assert torch.equal(rows["achieved_goal"], -rows["observation"])
    assert rows["action"][:, 0].tolist() == [100, 101, 0, 110, 111, 0, 120, 121, 0, 130, 0]
    assert rows["episode"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3]


def test_steps_left():
    assert steps_left(torch.tensor([4, 4, 4, 1, 7, 7])).tolist() == [2, 1, 0, 0, 1, 0]


@given(st.lists(st.integers(1, 9), max_size=8), st.integers(1, 4), st.integers(1, 12))
def test_windows_and_pairs_stay_inside_their_episode(lengths, length, most):
    episode = torch.repeat_interleave(torch.tensor([*lengths, length + 1]))
    sampler = WindowSampler(episode, length)
    starts = sampler.starts(2000)
    offsets = sampler.offsets(starts, most)
    assert torch.equal(episode[starts], episode[starts + length])
    assert torch.equal(episode[starts], episode[starts + offsets])
    assert offsets.min() == 1
    assert offsets.max() == min(most, max([*lengths, length + 1]) - 1)
    assert len(starts.unique()) == sum(max(0, each - length) for each in lengths) + 1


def test_data_with_no_window_is_refused():
    with pytest.raises(InputError, match="3 steps long"):
        WindowSampler(torch.tensor([0, 0, 0, 1, 1]), 3)


def test_whole_episodes_are_held_out():
    data = TensorDict(episode=torch.arange(40).repeat_interleave(3), batch_size=[120])
    held, seen = (set(split(data, each)["episode"].tolist()) for each in (True, False))
    assert held == {0, 20}
    assert seen == set(range(40)) - held


def test_explored_actions_replay_on_the_exact_physics(tiny_run):
    data = load_dataset(tiny_run)
    rows = WindowSampler(data["episode"], 1).starts(64)
    env = make_env("umaze", 64, backend="mujoco")
    state = env.reset()
    qpos, qvel = torch.cat([data["achieved_goal"], data["observation"]], 1)[rows].split([15, 14], 1)
    env.physics.qpos[:], env.physics.qvel[:] = qpos, qvel
    after = env.step(state.set("action", data["action"][rows]))["next"]
    torch.testing.assert_close(
        after["observation"], data["observation"][rows + 1], atol=1e-3, rtol=0
    )
