import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from mirage_tl import make_env
from mirage_tl.maze.robots import Ant

ANT = Ant()
ROOM = ("#####", "#...#", "#...#", "#...#", "#####")


def random_state(seed):
    random = np.random.default_rng(seed)
    body = Rotation.from_euler("ZYX", random.uniform(-1, 1, 3) * (np.pi, 0.5, 0.5))
    observation = random.normal(size=27)
    observation[1:5] = body.as_quat(scalar_first=True)
    return body, observation, random.normal(size=2)


def body_frame(observation, offset):
    return ANT.to_body_frame(torch.tensor(observation).float(), torch.tensor(offset).float())


@given(st.integers(0, 10**6))
def test_features_match_scipy_rotations(seed):
    body, observation, offset = random_state(seed)
    features, symmetry = body_frame(observation, offset)
    turn = Rotation.from_euler("z", symmetry.item() * np.pi / 2)
    tilt = Rotation.align_vectors(body.apply([0, 0, 1]), [0, 0, 1])[0]
    heading = tilt.inv() * body * turn
    up = (body * turn).inv().apply([0, 0, 1])
    spin, velocity = turn.inv().apply(observation[16:19]), heading.inv().apply(observation[13:16])
    direction = heading.inv().apply([*offset / np.linalg.norm(offset), 0])[:2]

    vectors = np.stack([up, spin, velocity])
    expected = [observation[0], up[2], velocity[2], spin[2], *vectors[:, 0], *vectors[:, 1]]
    np.testing.assert_allclose(features[:10], expected, atol=1e-5)
    np.testing.assert_allclose(features[-2:], direction, atol=1e-5)
    assert direction[0] >= abs(direction[1]) - 1e-5  # within 45° of straight ahead


def test_the_four_frames_are_a_symmetry_of_the_real_physics():
    """Four ants act alike in their own frames, so their paths are quarter turns of one another."""
    env = make_env(ROOM, 4, backend="mujoco")
    state = env.reset()
    env.physics.qpos[:, :2] = 0
    offsets = torch.tensor([[1, 0.2], [-0.2, 1], [-1, -0.2], [0.2, -1]])
    for _ in range(10):
        features, symmetry = ANT.to_body_frame(state["observation"], offsets)
        assert sorted(symmetry[:, 0].tolist()) == [0, 1, 2, 3]
        torch.testing.assert_close(features, features[:1].expand(4, -1), atol=1e-4, rtol=0)
        action = ANT.from_body_frame((torch.rand(8) - 0.5).expand(4, -1), symmetry)
        state = env.step(state.set("action", action))["next"]
    x, y = state["achieved_goal"][0].tolist()
    assert abs(x) + abs(y) > 0.02
    expected = torch.tensor([[x, y], [-y, x], [-x, -y], [y, -x]])
    torch.testing.assert_close(state["achieved_goal"], expected, atol=1e-4, rtol=0)


def test_a_fall_is_a_tilt_past_the_horizontal():
    observation = torch.zeros(3, 27)
    tilts = Rotation.from_euler("ZY", [[70, 0], [10, 85], [200, 95]], degrees=True)
    observation[:, 1:5] = torch.from_numpy(tilts.as_quat(scalar_first=True))
    assert ANT.has_fallen(observation)[:, 0].tolist() == [False, False, True]
