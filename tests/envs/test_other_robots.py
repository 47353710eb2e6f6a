import os
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import check_env_specs

from mirage_tl import load_dataset, make_env
from mirage_tl.errors import InputError
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.reference import make_reference_env
from mirage_tl.maze.robots import ROBOTS
from mirage_tl.maze.task import MazeTask


def follow(env, qpos, qvel, actions):
    """Our environment's [steps, qpos and qvel] from this state."""
    state = env.reset()
    env.physics.qpos[0], env.physics.qvel[0] = torch.tensor(qpos), torch.tensor(qvel)
    states = []
    for action in actions:
        env.step(state.set("action", torch.from_numpy(action)[None]))
        states.append(torch.cat([env.physics.qpos[0], env.physics.qvel[0]]))
    return torch.stack(states).numpy()


@pytest.mark.parametrize("name", ["medium", "large", "giant", "teleport"])
def test_ogbench_mazes_lie_where_the_reference_ones_do(name):
    reference = make_reference_env(MazeTask(maze=f"ogbench-{name}")).unwrapped
    maze = Maze.of(f"ogbench-{name}")
    assert maze.walls.tolist() == reference.maze_map.tolist()
    walls = [reference.ij_to_xy(cell) for cell in np.argwhere(maze.walls)]
    assert np.array_equal(maze.boxes()[0], walls)


def test_gymnasium_mazes_are_the_reference_ones():
    from gymnasium_robotics.envs.maze.maps import LARGE_MAZE, MEDIUM_MAZE

    assert Maze.of("medium").walls.tolist() == MEDIUM_MAZE
    assert Maze.of("large").walls.tolist() == LARGE_MAZE


@pytest.mark.parametrize("maze", ["ogbench-medium", "ogbench-giant"])
def test_the_ogbench_ant_moves_as_the_reference_one_against_a_wall(maze):
    reference = make_reference_env(MazeTask(maze=maze)).unwrapped
    reference.reset(seed=0)
    qpos, qvel = reference.init_qpos.copy(), reference.init_qvel.copy()
    qpos[:2], qvel[0] = (-0.9, 0.3), -3
    reference.set_state(qpos, qvel)
    reference.data.qacc_warmstart[:] = 0
    actions = np.random.default_rng(0).uniform(-1, 1, (25, 8)).astype(np.float32)
    theirs, touched = [], set()
    for action in actions:
        theirs.append(reference.step(action)[0])
        touched |= {reference.model.geom(geom).name for geom in reference.data.contact.geom.flat}
    assert "block_1_0" in touched
    ours = follow(make_env(maze, backend="mujoco"), qpos, qvel, actions)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_ogbench_ant_starts_with_the_reference_noise():
    reference = make_reference_env(MazeTask(maze="ogbench-medium")).unwrapped
    theirs = np.array([reference.reset_model()[2:] for _ in range(2000)])
    ours = make_env("ogbench-medium", 2000, backend="mujoco").reset()["observation"].numpy()
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=0.015)
    np.testing.assert_allclose(ours.std(0), theirs.std(0), atol=0.01)


def test_the_point_moves_as_the_reference_one_at_its_speed_limit_and_against_walls():
    reference = make_reference_env(MazeTask(maze="large", robot="point")).unwrapped
    reference.reset(seed=0)
    qpos, qvel = np.array([-4.5, 1.0]), np.zeros(2)
    reference.point_env.set_state(qpos, qvel)
    actions = np.repeat([[1, 0], [0.3, 1], [-1, -1]], 130, axis=0).astype(np.float32)
    theirs = np.array([reference.step(action)[0]["observation"] for action in actions])
    assert theirs[:, 2].max() > 5
    ours = follow(make_env("large", robot="point", backend="mujoco"), qpos, qvel, actions)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("robot", ROBOTS)
def test_each_robot_meets_its_specs_and_its_description(robot):
    env, body = make_env("umaze", 8, robot=robot, backend="mujoco"), ROBOTS[robot]()
    check_env_specs(env)
    model = body.model().compile()
    assert model.opt.timestep * body.frame_skip == pytest.approx(body.step_seconds)
    state = env.rollout(3)[:, -1]
    velocity = state["next", "observation"][:, body.velocity]
    assert robot == "ogbench-point" or torch.equal(velocity, env.physics.qvel[:, :2].float())
    command, symmetry = torch.randn(8, body.action_size), torch.randint(4, (8, 1))
    action = body.action_in_body_frame(command, symmetry)
    assert torch.equal(body.from_body_frame(action, symmetry), command)


def ogbench_point(maze, num_envs=1):
    task = MazeTask(maze=maze, robot="ogbench-point")
    reference = make_reference_env(task).unwrapped
    reference.reset(seed=0)
    return task.env(num_envs, "cpu", seed=0), reference


def test_the_ogbench_point_moves_as_the_reference_one_along_walls_and_into_corners():
    env, reference = ogbench_point("ogbench-medium")
    reference.set_state(np.zeros(2), np.zeros(2))
    actions = np.repeat([[-1, 0.2], [0.3, 1], [1, -0.7], [0, -1]], 40, axis=0).astype(np.float32)
    theirs = np.array([reference.step(action)[0] for action in actions])
    assert theirs[:, 0].min() == pytest.approx(-1.3, abs=0.1)  # a wall, less the ball's radius
    ours = follow(env, np.zeros(2), np.zeros(2), actions)
    np.testing.assert_allclose(ours[:, :2], theirs, atol=1e-5)
    assert env.robot.goal_radius == reference._goal_tol


@pytest.mark.parametrize("start", [(20.0, 8.05), (0.0, 12.05)])
def test_a_teleport_takes_the_point_when_and_where_the_reference_one_does(start):
    env, reference = ogbench_point("ogbench-teleport", 60)
    state, north, steps = env.reset(), np.float32([0, 1]), 13
    env.physics.qpos[:] = torch.tensor(start)
    rollout = env.rollout(
        steps + 1,
        TensorDictModule(lambda: torch.from_numpy(north).repeat(60, 1), [], ["action"]),
        tensordict=state,
        auto_reset=False,
    )["next"]
    landings = set()
    for seed in range(20):
        np.random.seed(seed)
        reference.set_state(np.array(start), np.zeros(2))
        *walk, landing = (reference.step(north)[0] for _ in range(steps + 1))
        landings.add(tuple((landing * 10).round()))
    np.testing.assert_allclose(rollout["achieved_goal"][0, :-1], walk, atol=1e-5)
    assert set(map(tuple, (rollout["achieved_goal"][:, -1] * 10).round().tolist())) == landings
    assert len(landings) == 3
    assert rollout["teleported"][0, :, 0].tolist() == [False] * steps + [True]


def test_a_teleport_keeps_the_ants_pose_and_no_episode_starts_or_aims_where_it_is_hopeless():
    env = make_env("ogbench-teleport", 400, backend="mujoco", seed=0)
    check_env_specs(env, break_when_any_done=False)
    state = env.reset()
    places = torch.cat([state["achieved_goal"], state["desired_goal"]])
    assert torch.cdist(places, torch.tensor([[20.0, 12], [0, 16], [24, 0]])).min() > 2.9
    env.physics.qpos[:, :2] = torch.tensor([20.0, 12])
    seen = env.rand_step(state)["next", "observation"]
    assert torch.equal(env.physics.qpos[:, 2:].float(), seen[:, :13])
    assert env.physics.qpos[:, :2].unique(dim=0).tolist() == [[0, 20], [24, 0], [36, 20]]


@pytest.mark.parametrize(
    ("maze", "robot"),
    [("maze2d-umaze", "point"), ("antmaze-umaze", "ogbench-ant"), ("maze2d-large", "point")],
)
def test_data_in_the_wrong_maze_is_told_its_own(maze, robot):
    env = make_env(maze, 200, backend="mujoco", seed=0)
    rows = env.rollout(6).select("observation", "achieved_goal", "action").reshape(-1)
    rows["episode"] = torch.arange(1200) // 6
    assert MazeTask(maze=maze).robot == robot
    assert MazeTask(maze=maze).adopt(rows.clone(), "it")[1].cells == env.maze.floor.sum()
    with pytest.raises(InputError, match=f"It fits env.robot={robot} and --maze {maze}"):
        MazeTask().adopt(rows.clone(), "it")
    with pytest.raises(InputError, match=f"It fits --maze {maze}"):
        MazeTask(robot=robot).adopt(rows.clone(), "it")


@pytest.mark.parametrize(("unit", "robot"), [(1, "ogbench-point"), (100, None)])
def test_ogbenchs_point_is_known_by_its_stride_and_not_by_its_widths(unit, robot):
    rows = ogbench_point("ogbench-large", 8)[0].rollout(20).reshape(-1)
    arrays = {"observations": unit * rows["observation"], "actions": rows["action"]}
    arrays |= {"positions": arrays["observations"], "terminals": torch.arange(160) % 20 == 19}
    assert MazeTask(maze=None).adopt(load_dataset(arrays), "it")[1].robot == robot


@pytest.mark.skipif("MIRAGE_TEST_DATA" not in os.environ, reason="needs MIRAGE_TEST_DATA")
@pytest.mark.parametrize("name", ["maze2d-umaze", "maze2d-medium"])
def test_our_maze2d_repeats_the_steps_of_d4rls_files_and_has_its_walls_where_they_bounce(name):
    data = load_dataset(Path(os.environ["MIRAGE_TEST_DATA"], f"{name}.hdf5"))
    states = MazeTask(maze=name).adopt(data, name)[0]["observation"]
    env = make_env(name, len(states), backend="mujoco")
    now = env.reset().set("action", data["action"])
    env.physics.qpos[:], env.physics.qvel[:] = states.split(2, dim=-1)
    errors = (env.step(now)["next", "observation"][:-1] - states[1:]).abs().amax(-1)
    assert errors.quantile(0.95) < 1e-4  # the files repeat a row at each new goal
    centres, halves = map(torch.tensor, env.maze.boxes())
    gaps = ((states[:, None, :2] - centres).abs() - halves).clamp(min=0).norm(dim=-1)
    assert gaps.min().item() == pytest.approx(0.1, abs=0.03)  # the ball's radius
