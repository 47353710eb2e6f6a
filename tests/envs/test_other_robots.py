import numpy as np
import pytest
import torch
from torchrl.envs import check_env_specs

from mirage_tl import make_env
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


@pytest.mark.parametrize("name", ["medium", "large", "giant"])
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
    assert torch.equal(
        state["next", "observation"][:, body.velocity], env.physics.qvel[:, :2].float()
    )
    command, symmetry = torch.randn(8, body.action_size), torch.randint(4, (8, 1))
    action = body.action_in_body_frame(command, symmetry)
    assert torch.equal(body.from_body_frame(action, symmetry), command)
