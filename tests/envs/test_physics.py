"""Both back ends, against the reference Gymnasium environment."""

import pickle
from copy import deepcopy

import mujoco
import numpy as np
import pytest
import torch

from mirage_tl import make_env
from mirage_tl.errors import InputError, SimulationError
from mirage_tl.maze.reference import make_reference_env
from mirage_tl.maze.task import MazeTask

# Warp runs on a GPU if there is one, and else on its CPU device.
PHYSICS = [
    {"backend": "mujoco"},
    {"backend": "mujoco", "contact_forces": True},
    {"backend": "warp"},
]


def step(env, action):
    state = env.fake_tensordict().set("action", torch.as_tensor(action, device=env.device))
    return env.step(state.exclude("next"))["next"].cpu()


def touches_a_wall(reference):
    kinds = reference.model.geom_type[reference.data.contact.geom]
    return bool((kinds == mujoco.mjtGeom.mjGEOM_BOX.value).any())


def reference_thrown_at_a_wall(seed):
    reference = make_reference_env(MazeTask()).unwrapped
    reference.reset(seed=seed)
    qpos, qvel = reference.data.qpos.copy(), reference.data.qvel.copy()
    qpos[:2], qvel[:2] = (4.7, 4.5), (2.0, 1.5)  # into the top right corner
    reference.ant_env.set_state(qpos, qvel)
    return reference


def copy_state(reference, env):
    env.physics.qpos[:] = torch.from_numpy(reference.data.qpos)
    env.physics.qvel[:] = torch.from_numpy(reference.data.qvel)


def test_c_mujoco_follows_the_reference_trajectory_without_correction():
    reference, env = reference_thrown_at_a_wall(0), make_env(backend="mujoco")
    env.reset()
    copy_state(reference, env)
    wall_steps = 0
    for action in np.random.default_rng(0).uniform(-1, 1, (60, 1, 8)).astype(np.float32):
        expected, ours = reference.step(action[0])[0], step(env, action)
        wall_steps += touches_a_wall(reference)
        np.testing.assert_allclose(ours["observation"][0], expected["observation"][:27], atol=1e-5)
        np.testing.assert_allclose(ours["achieved_goal"][0], expected["achieved_goal"], atol=1e-5)
    assert wall_steps >= 3


def test_each_warp_step_matches_the_reference_step():
    """From the same state each time: float32 errors would otherwise grow chaotically."""
    env = make_env(backend="warp")
    env.reset()
    errors, at_wall = [], []
    for seed in range(3):
        reference = reference_thrown_at_a_wall(seed)
        for action in np.random.default_rng(seed).uniform(-1, 1, (30, 1, 8)).astype(np.float32):
            copy_state(reference, env)
            expected, ours = reference.step(action[0])[0], step(env, action)
            errors.append(
                np.abs(ours["observation"][0].numpy() - expected["observation"][:27]).max()
            )
            at_wall.append(touches_a_wall(reference))
    assert sum(at_wall) >= 5
    assert max(errors) < 1e-3


@pytest.mark.parametrize("options", PHYSICS)
def test_a_partial_reset_restarts_only_the_masked_environments(options):
    env, twin = (make_env(num_envs=2, seed=0, **options) for _ in range(2))
    action = torch.full((2, 8), 0.3)
    for each in (env, twin):
        first = each.reset()
        moved = step(each, action)
    mask = torch.tensor([[True], [False]])
    after = env.reset(moved.clone().set("_reset", mask).to(env.device))
    torch.testing.assert_close(after["observation"][0], first["observation"][0])
    ours, expected = step(env, action), step(twin, action)
    for key in ("observation", "achieved_goal", "desired_goal"):
        torch.testing.assert_close(ours[key][1], expected[key][1], atol=1e-4, rtol=0)
    torch.testing.assert_close(ours["observation"][0], moved["observation"][0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", PHYSICS)
@pytest.mark.parametrize("fault", ["nan velocity", "huge velocity", "nan action"])
def test_a_diverged_environment_is_counted_hidden_and_reset(options, fault):
    env = make_env(num_envs=2, **options)
    state = env.reset().set("action", torch.zeros(2, 8, device=env.device))
    if fault == "nan action":
        state["action"][0, 0] = torch.nan
    else:
        env.physics.qvel[0, 7] = torch.nan if fault == "nan velocity" else 1e30
    transition, state = env.step_and_maybe_reset(state)
    after = transition["next"]
    assert after["diverged"][:, 0].tolist() == after["truncated"][:, 0].tolist() == [True, False]
    assert torch.equal(after["observation"][0], transition["observation"][0])

    later = env.rollout(3, tensordict=state, auto_reset=False)["next"]
    assert not later["diverged"].any()
    assert later["observation"].isfinite().all()
    assert env.divergences == 1


@pytest.mark.parametrize("options", PHYSICS)
def test_the_integrator_switches_both_ways(options):
    env = make_env(**options)

    def first_step(integrator):
        env.set_integrator(integrator)
        env.reset()
        return step(env, torch.full((1, 8), 0.5))["observation"]

    exact, euler, again = map(first_step, ("exact", "euler", "exact"))
    assert (exact - euler).abs().max() > 0.01
    torch.testing.assert_close(exact, again, atol=1e-4, rtol=0)


def test_warp_overflow_is_an_error():
    env = make_env(backend="warp", max_constraints=2)  # four ankles start beyond their limits
    with pytest.raises(SimulationError, match=r"NEFC.*max_constraints"):
        env.rollout(3)


def test_contact_forces_are_the_reference_observations_last_78_values():
    reference, env = reference_thrown_at_a_wall(0), make_env(backend="mujoco", contact_forces=True)
    assert not env.reset()["contact_forces"].any()
    copy_state(reference, env)
    touching = 0
    for action in np.random.default_rng(0).uniform(-1, 1, (60, 1, 8)).astype(np.float32):
        expected, ours = reference.step(action[0])[0]["observation"], step(env, action)
        both = torch.cat([ours["observation"], ours["contact_forces"]], dim=-1)
        np.testing.assert_allclose(both[0], expected, atol=1e-5)
        touching += expected[27:].any()
    assert touching >= 10
    assert not env.reset()["contact_forces"].any()


def test_warps_contact_forces_match_the_reference_ones():
    reference, env = reference_thrown_at_a_wall(0), make_env(backend="warp", contact_forces=True)
    env.reset()
    touching = 0
    for action in np.random.default_rng(0).uniform(-1, 1, (40, 1, 8)).astype(np.float32):
        copy_state(reference, env)
        expected = reference.step(action[0])[0]["observation"][27:]
        np.testing.assert_allclose(step(env, action)["contact_forces"][0], expected, atol=0.02)
        touching += expected.any()
    assert touching >= 5


def test_a_thin_wall_stops_the_ant_inside_the_walls_cell():
    env = make_env(backend="mujoco", wall_thickness=0.3)
    env.reset()
    env.physics.qpos[0, :2], env.physics.qvel[0, 1] = torch.tensor([-4.0, 1.9]), -4.0
    nearest = min(step(env, torch.zeros(1, 8))["achieved_goal"][0, 1] for _ in range(30))
    assert 0.15 < nearest < 1.3


@pytest.mark.parametrize("robot", ["point", "ogbench-ant"])
@pytest.mark.slow
def test_warp_steps_the_other_robots_as_c_mujoco_does(robot):
    exact, warp = (make_env(num_envs=8, robot=robot, backend=b, seed=0) for b in ("mujoco", "warp"))
    exact.reset(), warp.reset()
    exact.physics.qvel[:, :2] = 4.0  # towards walls
    errors = []
    for action in torch.rand(25, 8, exact.robot.action_size) * 2 - 1:
        warp.physics.qpos[:], warp.physics.qvel[:] = exact.physics.qpos, exact.physics.qvel
        expected, ours = step(exact, action), step(warp, action)
        errors.append((ours["observation"] - expected["observation"]).abs().amax(-1))
    assert torch.cat(errors).quantile(0.95) < 1e-3


POINT_MAZE = {"robot": {"gymnasium": "gymnasium_robotics:PointMaze_UMaze-v3"}, "device": "cpu"}


@pytest.mark.parametrize("options", [*PHYSICS, POINT_MAZE])
def test_an_environment_outside_the_step_mask_waits_and_then_goes_on_as_if_it_had_not(options):
    env, twin = (make_env(num_envs=2, seed=0, episode_steps=2, **options) for _ in range(2))
    action = torch.full_like(env.action_spec.zero(), 0.3)
    state, _ = env.reset(), twin.reset()
    first, second = step(twin, action), step(twin, action)
    state.update({"action": action, "_step": torch.tensor([True, False], device=env.device)})
    after = env.step(state)["next"].cpu()
    torch.testing.assert_close(after["observation"][0], first["observation"][0], atol=1e-3, rtol=0)
    assert torch.equal(after["observation"][1], state["observation"][1].cpu())
    later = step(env, action)
    expected = torch.stack([second["observation"][0], first["observation"][1]])
    torch.testing.assert_close(later["observation"], expected, atol=1e-3, rtol=0)
    assert later["truncated"][:, 0].tolist() == [True, False]


@pytest.mark.parametrize("options", PHYSICS)
@pytest.mark.parametrize("duplicate", [deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_from_the_same_state_and_shares_nothing(options, duplicate):
    env, action = make_env(num_envs=2, seed=0, **options), torch.full((2, 8), 0.3)
    env.set_integrator("euler")
    env.rollout(2)
    twin = duplicate(env)
    for _ in range(2):
        theirs, ours = step(twin, action), step(env, action)
        torch.testing.assert_close(theirs["observation"], ours["observation"], atol=1e-3, rtol=0)
        assert torch.equal(twin.reset()["desired_goal"], env.reset()["desired_goal"])


def test_a_device_that_cannot_simulate_is_named(monkeypatch):
    import warp

    from mirage_tl.envs.warp_physics import WarpPhysics

    env = make_env(device="cpu")
    assert env.to("cpu") is env
    with pytest.raises(InputError, match="make another with device='cuda'"):
        env.to("cuda")
    with pytest.raises(InputError, match="not on mps"):
        make_env(device="mps")
    monkeypatch.setattr(warp, "is_cuda_available", lambda: False)
    with pytest.raises(InputError, match="driver R580"):
        WarpPhysics(env.robot.model().compile(), 1, 1, torch.device("cuda"))
