"""A user's model is simulated as its author wrote it, or refused by name."""

import shutil
from importlib.resources import files
from pathlib import Path
from zipfile import ZipFile

import mujoco
import numpy as np
import pytest
import torch

from mirage_tl import load_dataset, make_env
from mirage_tl.errors import InputError, SimulationError
from mirage_tl.maze.robots import MJCFRobot
from mirage_tl.maze.task import MazeTask

PUCK = (Path(__file__).parents[2] / "examples/puck.xml").read_text()
HOPPER = """<mujoco>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <body pos="0 0 1">
      <freejoint/><geom name="torso" size="0.2"/>
      <body><joint name="hip" range="30 90"/><geom size="0.05" pos="0.3 0 0"/></body>
    </body>
  </worldbody>
  <actuator><position joint="hip" ctrlrange="0.5 1.5" timeconst="0.1"/></actuator>
  <keyframe>
    <key name="flying" qpos="0 0 3 1 0 0 0 0.6"/>
    <key name="home" qpos="7 7 0.25 1 0 0 0 1.25" act="1.25"/>
  </keyframe>
</mujoco>"""
TETRAHEDRON = "v 0 0 0\nv .3 0 0\nv 0 .3 0\nv 0 0 .3\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
ROOM = ("#####", "#...#", "#...#", "#...#", "#####")


def env_of(xml, changes=(), name="mine.xml", num_envs=1, backend="mujoco", **robot):
    for old, new in dict(changes).items():
        assert old in xml
        xml = xml.replace(old, new)
    Path(name).write_text(xml)
    return make_env(ROOM, num_envs, robot={"mjcf": name, **robot}, backend=backend, seed=0)


def hold(env, action, steps):
    """[steps, qpos and qvel], from the middle of the room."""
    state, states = env.reset(), []
    env.physics.qpos[:, :2] = 0
    for _ in range(steps):
        env.step(state.set("action", torch.tensor([action], device=env.device).float()))
        states.append(torch.cat([env.physics.qpos[0], env.physics.qvel[0]]).cpu())
    return torch.stack(states).numpy()


def in_mujoco(path, control, steps, keyframe=-1):
    model = mujoco.MjModel.from_xml_path(str(path))
    data, states = mujoco.MjData(model), []
    mujoco.mj_resetDataKeyframe(model, data, keyframe)
    data.qpos[:2], data.ctrl[:] = 0, control
    for _ in range(steps):
        mujoco.mj_step(model, data)
        states.append(np.concatenate([data.qpos, data.qvel]))
    return np.array(states)


@pytest.mark.parametrize(
    ("name", "reach"), [("point", [1, 0.25]), ("swimmer", 1), ("humanoid", 0.4)]
)
def test_gymnasiums_models_move_as_in_mujoco_even_in_training(name, reach):
    path = files("gymnasium") / f"envs/mujoco/assets/{name}.xml"
    env = env_of(path.read_text())
    env.set_integrator("euler")
    expected = in_mujoco(path, 0.5 * np.array(reach), 80)
    np.testing.assert_allclose(hold(env, [0.5] * env.robot.action_size, 80), expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["mujoco", "warp"])
def test_it_starts_from_its_home_keyframe(backend):
    env = env_of(HOPPER, backend=backend, num_envs=2)
    state = env.reset()
    assert state["observation"][:, :6].tolist() == [[0.25, 1, 0, 0, 0, 1.25]] * 2
    env.physics.qpos[:, 2] = 2
    env.reset(state.set("_reset", torch.tensor([[False], [True]], device=env.device)))
    assert env.physics.qpos[:, 2].tolist() == [2, 0.25]


def test_actions_span_its_control_range():
    env = env_of(HOPPER)
    expected = in_mujoco("mine.xml", 0.75, 20, keyframe=1)
    np.testing.assert_allclose(hold(env, [-0.5], 20), expected, atol=1e-4)
    assert env.robot.specs.action_range == ((0.5,), (1.5,))


def test_a_stiff_servo_keeps_its_integrator_and_without_it_the_run_fails():
    servos = {"<motor": "<velocity", 'gear="9"': 'kv="800"'}
    env = env_of(PUCK, servos | {"<option": '<option integrator="implicitfast"'})
    env.set_integrator("euler")
    assert hold(env, [1, 0], 30)[-1, 2] == pytest.approx(1, abs=0.01)
    with pytest.raises(SimulationError, match=r"mine\.xml diverged"):
        env_of(PUCK, servos, num_envs=4).rollout(100, break_when_any_done=False)


@pytest.mark.parametrize(
    "changes",
    [
        {'condim="1"': 'contype="0" conaffinity="0"'},
        {'condim="1"': 'contype="4" conaffinity="2"'},
        {'pos="0 0 0.5"': 'pos="0 0 5"'},
        {'pos="0 0 0.5"': 'pos="0 0 -2"'},
    ],
)
def test_walls_stop_it_whatever_its_height_and_collision_masks(changes):
    assert hold(env_of(PUCK, changes), [1, 0], 200)[-1, 0] == pytest.approx(6 - 0.4, abs=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {'<geom name="floor" type="plane" size="0 0 1"/>': ""},
        {'name="floor"': 'contype="0" conaffinity="0"'},
        {'type="plane" size="0 0 1"': 'type="box" size="9 9 1" pos="0 0 -1"'},
        {"<worldbody>": '<default><geom contype="0" conaffinity="0"/></default><worldbody>'},
    ],
)
def test_it_comes_to_rest_on_a_floor_whether_or_not_it_brings_one(changes):
    assert hold(env_of(HOPPER, changes, frame_skip=20), [0], 20)[-1, 2] == pytest.approx(0.2, 0.02)


@pytest.mark.parametrize(
    ("xml", "old", "new", "message"),
    [
        (PUCK, ' ctrlrange="-1 1"', "", "actuator 0 needs a ctrlrange"),
        (PUCK, 'axis="1 0 0"', 'axis="0 0 1"', "slide along x and y"),
        (PUCK, "<body", '<body euler="0 0 30"', "slide along x and y"),
        (PUCK, 'pos="0 0 0.5"', 'pos="1 0 0.5"', "x = y = 0"),
        (PUCK, 'damping="3"', 'range="-2 2"', "do not span the maze"),
        (PUCK, 'mass="1"', 'pos="2.5 0 0"', "raise its cell_size"),
        (PUCK, '0.02"/>', '0.02"><flag contact="disable"/></option>', "contacts are disabled"),
        (PUCK, "</mujoco>", "", "XML"),
        (HOPPER, 'type="plane" size="0 0 1"', 'type="box" size="1 1 0.1"', "floor does not reach"),
    ],
    ids=lambda value: value[:20],
)
def test_a_model_that_does_not_fit_is_named(xml, old, new, message):
    with pytest.raises(InputError, match=f"(?s)mine.xml.*{message}"):
        env_of(xml, {old: new})


def test_a_model_that_warp_cannot_simulate_is_sent_to_c_mujoco():
    with pytest.raises(InputError, match=r"PGS.*use the mujoco backend"):
        env_of(PUCK, {"<option": '<option solver="PGS"'}, backend="warp")


@pytest.fixture
def spread_out():
    """A puck with an included file and a mesh, in a file whose suffix MuJoCo does not know."""
    Path("robot/meshes").mkdir(parents=True)
    Path("robot/meshes/shape.obj").write_text(TETRAHEDRON)
    Path("robot/assets.xml").write_text(
        '<mujoco><compiler meshdir="meshes"/><asset><mesh file="shape.obj"/></asset></mujoco>'
    )
    xml = PUCK.replace("<worldbody>", '<include file="assets.xml"/><worldbody>')
    Path("robot/puck.XML").write_text(xml.replace('"sphere" size="0.4"', '"mesh" mesh="shape"'))
    return lambda: MazeTask(maze=ROOM, robot=MJCFRobot(mjcf="robot/puck.XML"))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("puck.XML", 'gear="9"', 'gear="8"'),
        ("assets.xml", "<mesh ", '<mesh scale="2 2 2" '),
        ("meshes/shape.obj", "v .3 0 0", "v .4 0 0"),
    ],
)
def test_an_edit_to_any_of_its_files_changes_the_tasks_contents(spread_out, file, old, new):
    before, path = spread_out().contents(), Path("robot", file)
    assert spread_out().contents() == before
    path.write_text(path.read_text().replace(old, new))
    assert spread_out().contents() != before


def test_its_copy_has_the_same_contents_and_motion_when_the_original_is_gone(spread_out):
    task, later = spread_out(), spread_out()
    contents, motion = task.contents(), hold(task.env(1, "cpu"), [1, 0.5], 150)
    task.save_copies(Path())
    shutil.rmtree("robot")
    later.use_copies(Path(), always=False)
    assert (later.contents(), later.imports()) == (contents, [])
    np.testing.assert_allclose(hold(later.env(1, "cpu"), [1, 0.5], 150), motion, atol=1e-3)


@pytest.mark.parametrize(
    "element",
    [
        '<include file="{}/assets.xml"/>',
        '<asset><mesh file="{}/meshes/shape.obj"/></asset>',
        '<compiler meshdir="{}/meshes"/><asset><mesh file="shape.obj"/></asset>',
        '<asset><model name="other" file="model.xml"/></asset>',
    ],
)
def test_an_archive_reads_nothing_outside_itself(spread_out, element):
    with ZipFile("robot.mjz", "w") as archive:
        outside = element.format(Path("robot").resolve())
        archive.writestr("model.xml", PUCK.replace("<worldbody>", f"{outside}<worldbody>"))
    with pytest.raises(InputError, match="no asset in the archive"):
        make_env(robot={"mjcf": "robot.mjz"})


def test_flat_states_are_split_as_the_runs_own_robot_says():
    Path("mine.xml").write_text(HOPPER)
    states, task = torch.rand(9, 15), MazeTask(maze=ROOM, robot=MJCFRobot(mjcf="mine.xml"))
    data = task.adopt(load_dataset({"observations": states}), "it")[0]
    assert torch.equal(torch.cat([data["achieved_goal"], data["observation"]], dim=1), states)
    with pytest.raises(InputError, match="name them with --position"):
        task.adopt(load_dataset({"observations": states[:, 1:]}), "it")


def test_a_damaged_archive_is_named():
    Path("robot.mjz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"robot\.mjz.*damaged"):
        make_env(robot={"mjcf": "robot.mjz"})
