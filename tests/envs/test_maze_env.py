"""The task's rules, against the reference environment's."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from tensordict.nn import TensorDictModule
from torchrl.envs import check_env_specs

from mirage_tl import make_env
from mirage_tl.errors import InputError
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.reference import make_reference_env
from mirage_tl.maze.task import MazeTask

stand_still = TensorDictModule(lambda x: torch.zeros(len(x), 8), ["observation"], ["action"])


def cpu_env(num_envs, **options):
    return make_env("umaze", num_envs, backend="mujoco", seed=0, **options)


def test_specs_describe_what_it_returns():
    check_env_specs(cpu_env(3))


def test_the_u_maze_is_the_reference_one():
    from gymnasium_robotics.envs.maze.maps import U_MAZE

    assert Maze.of("umaze").walls.tolist() == U_MAZE


def test_cells_are_placed_as_gymnasium_places_them():
    rows = ("######", "#....#", "#.##.#", "######")
    reference, maze = make_reference_env(MazeTask(maze=rows)).unwrapped, Maze.of(rows)
    np.testing.assert_allclose(maze.centres(~maze.walls), reference.maze.unique_goal_locations)


def test_starts_and_goals_are_distributed_as_in_the_reference_environment():
    reference, ours = make_reference_env(MazeTask()), cpu_env(3000).reset()
    theirs = [reference.reset(seed=seed)[0] for seed in range(3000)]
    np.testing.assert_allclose(ours["observation"][0], theirs[0]["observation"][:27])

    def columns(start, goal):
        return np.column_stack([start, goal, np.linalg.norm(start - goal, axis=1)]).T

    keys = ("achieved_goal", "desired_goal")
    mine = columns(*(ours[key].numpy() for key in keys))
    expected = columns(*(np.array([each[key] for each in theirs]) for key in keys))
    assert mine[-1].min() >= 2  # never in the same cell
    assert min(ks_2samp(a, b).pvalue for a, b in zip(mine, expected, strict=True)) > 0.002


@pytest.mark.parametrize(("distance", "rewards"), [(0.44, [1, 0]), (0.46, [0, 0])])
def test_a_goal_pays_once_and_shows_a_step_longer_as_in_the_reference_environment(
    distance, rewards
):
    env, reference = cpu_env(1), make_reference_env(MazeTask()).unwrapped
    state = env.reset()
    env.goal = goal = state["achieved_goal"] + torch.tensor([distance, 0])
    reference.goal = reference_goal = reference.reset(seed=0)[0]["achieved_goal"] + [distance, 0]
    ours = env.rollout(2, stand_still, tensordict=state, auto_reset=False)["next"][0]
    theirs = [reference.step(np.zeros(8)) for _ in range(2)]

    assert ours["reward"][:, 0].tolist() == [each[1] for each in theirs] == rewards
    same_goal = [bool((each[0]["desired_goal"] == reference_goal).all()) for each in theirs]
    assert (ours["desired_goal"] == goal).all(-1).tolist() == same_goal == [True, not rewards[0]]
    assert not ours["done"].any()


def test_a_new_goal_is_never_already_reached_but_may_share_the_cell():
    env = cpu_env(2000)
    state = env.reset()
    env.goal = state["achieved_goal"].clone()
    after = env.step(stand_still(state))["next"]
    distance = (env.goal - after["achieved_goal"]).norm(dim=-1)
    assert after["reward"].all()
    assert 0.45 < distance.min() < 0.6


def test_only_the_time_limit_ends_an_episode():
    env = cpu_env(2, episode_steps=5)
    state = env.reset()
    env.physics.qpos[0, 3:7] = torch.tensor([0.0, 1, 0, 0])  # on its back
    rollout = env.rollout(10, tensordict=state, auto_reset=False, break_when_any_done=False)
    assert rollout["next", "truncated"][..., 0].tolist() == [[0, 0, 0, 0, 1] * 2] * 2
    assert not rollout["next", "terminated"].any()


def test_staggered_environments_end_in_turn():
    env = MazeTask(episode_steps=10).env(10, "cpu", stagger=True)
    ends = env.rollout(20, break_when_any_done=False)["next", "done"][..., 0]
    assert ends.sum(0).tolist() == [1] * 20
    assert ends.sum(1).tolist() == [2] * 10


def test_returned_tensors_are_not_live_views():
    env = cpu_env(2)
    state = env.reset()
    kept = state.clone()
    env.rollout(3)
    assert (state == kept).all()


def test_a_seed_fixes_the_episodes():
    first, second = (cpu_env(4).rollout(3, stand_still) for _ in range(2))
    assert (first == second).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"maze": "umazee"}, "did you mean umaze"),
        ({"num_envs": 0}, "at least 1"),
        ({"backend": "jax"}, "'mujoco' or 'warp'"),
        ({"maze": ("####", "#..#", "###")}, "row 3 has 3 cells"),
        ({"maze": ("####", "#.o#", "####")}, "row 2 has 'o'"),
        ({"maze": ("####", "#...", "####")}, "open to the outside"),
        ({"maze": ("#####", "#.#.#", "#####")}, "row 2, column 4 is sealed off"),
        ({"maze": ("###", "#.#", "###")}, "two floor cells"),
        ({"maze": ("#" * 33,) * 3}, "1 to 32"),
        ({"maze": ("",)}, "1 to 32"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        make_env(**arguments)


def test_thin_walls_are_posts_and_panels_that_tile_their_centre_lines():
    centres, halves = Maze(("####", "#..#", "####"), thickness=0.5).boxes()
    assert (4 * halves.prod(1)).sum() == pytest.approx(12.5 * 8.5 - 11.5 * 7.5)
    on_the_ring = (np.abs(centres[:, 0]) == 6) | (np.abs(centres[:, 1]) == 4)
    assert on_the_ring.all()
    assert (np.abs(centres) + halves).max(0).tolist() == [6.25, 4.25]


def test_the_curriculum_spreads_goals_from_near_to_the_whole_maze():
    env = cpu_env(2000)

    def distances(difficulty):
        env.difficulty = difficulty
        state = env.reset()
        return (state["desired_goal"] - state["achieved_goal"]).norm(dim=-1)

    easiest, middle, nearly = map(distances, (0, 0.5, 0.999))
    assert easiest.min() > 0.45
    assert easiest.mean() < 1 < 3 < middle.mean() < 4.5 < 5.5 < nearly.mean()
    assert nearly.max() > 12
