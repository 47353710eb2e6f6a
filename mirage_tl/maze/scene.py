"""One MuJoCo model of a robot, a floor and a maze's walls."""

import mujoco
import numpy as np

from mirage_tl.envs.robots import Robot
from mirage_tl.errors import InputError
from mirage_tl.maze.grid import Maze

_FEW_WALLS = 40
_SOLID = {"contype": 2**31 - 1, "conaffinity": 2**31 - 1}  # it meets all that meets anything
_SPARE_BIT = 2**30
_FREE, _SLIDE = int(mujoco.mjtJoint.mjJNT_FREE), int(mujoco.mjtJoint.mjJNT_SLIDE)
_PLANE = mujoco.mjtGeom.mjGEOM_PLANE


def build_model(robot: Robot, maze: Maze) -> mujoco.MjModel:
    """The robot as its author wrote it, among walls that stop it and on a floor that holds it.

    Its first keyframe is the one that episodes start from: `home`, if the robot has that. Raises
    `InputError` if the robot cannot be placed and driven in the maze.
    """
    spec = robot.model()
    if spec.key("home"):
        for key in [key for key in spec.keys if key.name != "home"]:
            spec.delete(key)
    model = spec.compile()
    start = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, start, 0)
    start.qpos[:2] = 0
    mujoco.mj_kinematics(model, start)
    try:
        _check_drive(model, start, maze)
        body = _solid_body(spec, model, start, maze)
        heights = start.geom_xpos[body, 2]
        bottom = min(0, heights.min(), _floor(spec, model, start, body, maze))
    except InputError as error:
        raise InputError(f"{robot}: {error}") from None
    _add_walls(spec, maze, bottom, max(robot.wall_height, heights.max()))
    model = spec.compile()
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ISLAND)  # one robot, one island
    return model


def _check_drive(model: mujoco.MjModel, start: mujoco.MjData, maze: Maze) -> None:
    kinds = model.jnt_type[:2].tolist()
    slides = kinds == [_SLIDE] * 2 and np.allclose(start.xaxis[:2], np.eye(2, 3))
    if not (slides or kinds[:1] == [_FREE]):
        raise InputError("the first joint must be free, or the first two slide along x and y")
    if slides and not np.allclose(start.xpos[model.jnt_bodyid[1], :2], 0):
        raise InputError("the sliding body's pos must have x = y = 0")
    (low, high), cells = model.jnt_range[:2].T, maze.centres(maze.floor)
    if slides and (model.jnt_limited[:2].astype(bool) & ((cells < low) | (cells > high))).any():
        raise InputError("the ranges of its sliding joints do not span the maze")
    if not model.nu:
        raise InputError("it has no actuator")
    for number, (low, high) in enumerate(model.actuator_ctrlrange):
        if low >= high:
            raise InputError(f"actuator {model.actuator(number).name or number} needs a ctrlrange")
    bits = mujoco.mjtDisableBit
    if model.opt.disableflags & (int(bits.mjDSBL_CONTACT) | int(bits.mjDSBL_CONSTRAINT)):
        raise InputError("its contacts are disabled, so no wall could stop it")


def _solid_body(
    spec: mujoco.MjSpec, model: mujoco.MjModel, start: mujoco.MjData, maze: Maze
) -> np.ndarray:
    """[geoms]: those of the robot that walls stop. If none of them collides, all are made to."""
    root = model.body_rootid[model.jnt_bodyid[0]]
    moves = model.body_weldid[model.geom_bodyid] > 0
    body = moves & (model.body_rootid[model.geom_bodyid] == root)
    if not body.any():
        raise InputError("it has no geom that a wall could stop")
    solid = body & (model.geom_contype | model.geom_conaffinity > 0)
    if not solid.any():
        solid = body
        for geom in (geom for geom in spec.geoms if body[geom.id]):
            geom.contype = _SPARE_BIT
    if (reach := np.abs(start.geom_xpos[solid, :2]).max()) > maze.cell / 2:
        raise InputError(f"it reaches {reach:.2g} m from its centre: raise its cell_size")
    return solid


def _floor(
    spec: mujoco.MjSpec, model: mujoco.MjModel, start: mujoco.MjData, body: np.ndarray, maze: Maze
) -> float:
    """The floor's height. A robot that can fall, and has no floor, is given one."""
    on_root = model.jnt_bodyid <= model.jnt_bodyid[min(1, model.njnt - 1)]
    lifts = on_root & (model.jnt_type == _SLIDE) & (start.xaxis[:, 2] != 0)
    if model.jnt_type[0] != _FREE and not (lifts & (model.jnt_limited == 0)).any():
        return 0
    types, affinities = model.geom_contype, model.geom_conaffinity
    meets = ((types[:, None] & affinities[body]) | (affinities[:, None] & types[body])).any(1)
    meets[model.pair_geom1] = meets[model.pair_geom2] = True
    ground = meets & (model.body_weldid[model.geom_bodyid] == 0)
    if not ground.any():
        height = min(0, (start.geom_xpos[:, 2] - model.geom_rbound)[body].min())
        spec.worldbody.add_geom(type=_PLANE, pos=(0, 0, height), size=(0, 0, 1), **_SOLID)
        return height
    centres, halves = start.geom_xpos[ground], model.geom_aabb[ground, 3:]
    halves = np.einsum("nij,nj->ni", np.abs(start.geom_xmat[ground].reshape(-1, 3, 3)), halves)
    under = np.abs(maze.centres(maze.floor)[:, None] - centres[:, :2]) <= halves[:, :2]
    if not under.all(-1).any(-1).all():
        raise InputError("its floor does not reach under the whole maze: give it a plane")
    return centres[:, 2].min()


def _add_walls(spec: mujoco.MjSpec, maze: Maze, bottom: float, top: float) -> None:
    for (x, y), half_sides in zip(*maze.boxes(), strict=True):
        body, centre = spec.worldbody, (x, y, (top + bottom) / 2)
        # A few walls are culled fastest as a static body each, in the broad phase. Many are culled
        # fastest as geoms of the world, in its tree of bounding boxes. The contacts are the same.
        if maze.walls.sum() <= _FEW_WALLS:
            body, centre = body.add_body(pos=centre), (0, 0, 0)
        half_size = (*half_sides, (top - bottom) / 2)
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, pos=centre, size=half_size, **_SOLID)
