"""A film of one episode. Nothing else in the package needs OpenGL."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium
import imageio.v3 as iio
import mujoco
import numpy as np
from torchrl.envs import TransformedEnv

from mirage_tl.agent import Agent
from mirage_tl.data.rollouts import transitions
from mirage_tl.envs.benchmark import BenchmarkTask, play_protocol
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError, MirageError
from mirage_tl.evaluation.score import Evaluation
from mirage_tl.files import SIGNATURE, replacing
from mirage_tl.maze.env import MazeEnv
from mirage_tl.maze.scene import build_model

_SIDE = 480  # pixels
_FRAME_SECONDS = 0.1  # of the simulation, and the film runs at twice its speed
_FRAMES_A_SECOND = 20
_STEPS_A_FRAME = 3  # of a Gymnasium environment
_FLOOR, _WALLS = (0.1, 0.13, 0.17, 1.0), (0.35, 0.37, 0.4, 1.0)
_MARKS = {"desired_goal": (1.0, (0.9, 0.1, 0.1, 0.8)), "subgoal": (0.5, (0.0, 0.8, 0.1, 1.0))}


def film(agent: Agent, task: Task, evaluation: Evaluation, seed: int, path: Path) -> None:
    """Writes the first episode that this seed gives, as a .gif or an .mp4."""
    if path.suffix not in (".gif", ".mp4"):
        raise InputError(f"--video must name a .gif or an .mp4 file, not {path}")
    if path.suffix == ".mp4" and find_spec("imageio_ffmpeg") is None:
        raise InputError("an .mp4 needs ffmpeg: pip install imageio-ffmpeg, or name a .gif")
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(task, BenchmarkTask):
        frames = _own_pictures(agent, task, seed)
    else:
        frames = _from_above(agent, evaluation.env(agent, task, 1, seed))
    options: dict[str, Any] = {"duration": 1000 / _FRAMES_A_SECOND, "loop": 0, "comment": SIGNATURE}
    if path.suffix == ".mp4":
        options = {"fps": _FRAMES_A_SECOND, "output_params": ["-metadata", f"comment={SIGNATURE}"]}
    with replacing(path) as file:
        file.write(iio.imwrite("<bytes>", frames, extension=path.suffix, **options))


@contextmanager
def _needing_opengl() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, RuntimeError, mujoco.FatalError) as error:
        raise MirageError(
            f"OpenGL did not start ({error}): install EGL, such as Debian's libegl1"
        ) from None


def _own_pictures(agent: Agent, task: BenchmarkTask, seed: int) -> list[np.ndarray]:
    """Those that a Gymnasium environment draws."""
    frames: list[np.ndarray] = []

    class Filmed(gymnasium.Wrapper):
        steps = 0

        def step(self, action: np.ndarray) -> Any:
            outcome = self.env.step(action)
            if self.steps % _STEPS_A_FRAME == 0 or outcome[2] or outcome[3]:
                with _needing_opengl():
                    frames.append(self.env.render())
            self.steps += 1
            return outcome

    with task.make_gymnasium(render_mode="rgb_array") as env:
        play_protocol(lambda: Filmed(env), agent, 1, seed)
    return frames


def _from_above(agent: Agent, env: TransformedEnv) -> list[np.ndarray]:
    """The robot, its goal in red and its subgoal in green."""
    if not isinstance(base := env.base_env, MazeEnv):
        raise InputError("--video draws our own mazes and those of --env, and this is neither")
    robot, maze = base.robot, base.maze
    model = build_model(robot, maze)
    model.vis.global_.offwidth = model.vis.global_.offheight = _SIDE
    scenery = model.body_weldid[model.geom_bodyid] == 0
    floor = model.geom_type[scenery] == int(mujoco.mjtGeom.mjGEOM_PLANE)
    model.geom_matid[scenery] = -1
    model.geom_rgba[scenery] = np.where(floor[:, None], _FLOOR, _WALLS)
    with _needing_opengl():
        renderer = mujoco.Renderer(model, _SIDE, _SIDE)

    steps = islice(transitions(env, agent.actor), base.episode_steps - 1)  # the next would reset it
    every = max(1, round(_FRAME_SECONDS / (model.opt.timestep * robot.frame_skip)))
    data, camera, frames = mujoco.MjData(model), mujoco.MjvCamera(), []
    centres = maze.centres(maze.walls)
    camera.lookat[:2] = (centres.min(0) + centres.max(0)) / 2
    camera.distance, camera.azimuth, camera.elevation = 1.3 * np.ptp(centres, 0).max(), 90, -90
    with renderer:
        for step in islice(steps, 0, None, every):
            data.qpos[:] = base.physics.qpos[0].cpu()
            mujoco.mj_forward(model, data)
            renderer.update_scene(data, camera)
            scene = renderer.scene
            for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
                scene.flags[flag] = False  # they are most of a software renderer's work
            for key, (share, colour) in _MARKS.items():
                mujoco.mjv_initGeom(
                    scene.geoms[scene.ngeom],
                    mujoco.mjtGeom.mjGEOM_SPHERE,
                    np.full(3, share * 0.45 * robot.scale),
                    np.append(step["next", key][0].cpu(), 0.0),
                    np.eye(3).ravel(),
                    np.array(colour, np.float32),
                )
                scene.ngeom += 1
            frames.append(renderer.render())
    return frames
