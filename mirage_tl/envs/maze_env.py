"""The batched maze environment, with the rules of Gymnasium-Robotics' continuing ant maze."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mujoco
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Unbounded

from mirage_tl.config import EnvConfig
from mirage_tl.envs.base import GoalEnv
from mirage_tl.envs.physics import ContactPhysics, Integrator, Physics, ThreadedPhysics, build_model
from mirage_tl.envs.robots import robot_of
from mirage_tl.errors import InputError
from mirage_tl.settings import validated

# A new goal is the first of these draws that is not already reached. All fail less than once in
# 10⁸ times in the smallest maze, and a fixed count keeps the step free of host synchronisation.
_GOAL_DRAWS = 8
_NEAR_GOAL_DRAWS = 64  # below the full difficulty, a goal is one of the nearer of these
# Staggered clocks share this many phases, so that most steps need no reset.
_CLOCK_PHASES = 10


class MazeEnv(GoalEnv):
    """Robots in separate copies of a maze, each sent to one random goal after another.

    Reaching a goal pays 1. As in the stock environment, that step's observation still shows the
    goal that was reached, and the next step's shows the new one. Only the time limit ends an
    episode, unless the world diverges: then the step repeats its last observation, pays nothing,
    is marked `diverged` and `truncated`, and counts towards `divergences`.

    With `stagger`, the worlds' time limits are spread out, and a reset leaves the clock running.
    With a `difficulty` below 1, goals are drawn from that share of them that lies nearest.
    With `apart`, an episode has one goal, which pays once, and lies as `Maze.far_pairs` says.
    """

    def __init__(
        self,
        config: EnvConfig,
        num_envs: int,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        stagger: bool = False,
        contact_forces: bool = False,
        apart: float | None = None,
    ) -> None:
        super().__init__(config, robot_of(config), num_envs, device)
        maze = config.layout
        self._jitter = maze.jitter
        model = build_model(self.robot, maze)
        self._integrators = {
            "exact": int(model.opt.integrator),
            "euler": int(mujoco.mjtIntegrator.mjINT_EULER),
        }
        self.integrator: Integrator = "exact"
        self._contact_forces = contact_forces
        self.physics = self._make_physics(model)
        self._cells = torch.tensor(maze.centres(~maze.walls), device=self.device).float()
        self._random = torch.Generator(self.device)
        self._set_seed(seed)
        self._stagger = stagger
        self._pairs = None
        if apart is not None:
            self._pairs = torch.tensor(maze.far_pairs(apart), device=self.device)
        self._paid = torch.zeros(num_envs, 1, dtype=torch.bool, device=self.device)

        self.goal = torch.zeros(num_envs, self.robot.goal_size, device=self.device)
        self.divergences = torch.zeros((), dtype=torch.long, device=self.device)
        self._state = self._read_state()
        self._forces = torch.zeros(num_envs, self.robot.contact_size, device=self.device)
        self._clock = torch.zeros(num_envs, 1, dtype=torch.long, device=self.device)
        if stagger:
            phase = torch.arange(num_envs, device=self.device)[:, None] % _CLOCK_PHASES
            self._clock += phase * config.episode_steps // _CLOCK_PHASES
        if contact_forces:
            forces = Unbounded(self._forces.shape, device=self.device)
            self.observation_spec["contact_forces"] = forces

    def _make_physics(self, model: mujoco.MjModel) -> Physics:
        worlds, on_cpu = self.batch_size[0], self.device.type == "cpu"
        backend = self.config.backend or ("mujoco" if on_cpu else "warp")
        if backend == "warp":
            from mirage_tl.envs.warp_physics import WarpPhysics  # slow to import

            options = self.config.max_contacts, self.config.max_constraints, self._contact_forces
            return WarpPhysics(model, worlds, self.robot.frame_skip, self.device, *options)
        if not on_cpu:
            raise InputError(f"the mujoco backend runs on the CPU, not on {self.device}: use warp")
        physics = ContactPhysics if self._contact_forces else ThreadedPhysics
        return physics(model, worlds, self.robot.frame_skip)

    def set_integrator(self, integrator: Integrator) -> None:
        """Switches between the benchmark's physics and Euler steps, which are 4 times cheaper."""
        if integrator != self.integrator:
            self.physics.set_integrator(self._integrators[integrator])
            self.integrator = integrator

    def _set_seed(self, seed: int | None) -> None:
        self._random.manual_seed(int(torch.randint(2**62, ())) if seed is None else seed)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        mask = self._reset_mask(tensordict)
        cells = len(self._cells)
        goal_cell = self._draw_index(cells, self.batch_size)
        start_cell = (goal_cell + 1 + self._draw_index(cells - 1, self.batch_size)) % cells
        if self._pairs is not None:
            start_cell, goal_cell = self._pairs[
                self._draw_index(len(self._pairs), self.batch_size)
            ].T
            self._paid &= ~mask

        self.physics.reset(mask[:, 0])
        if noise := self.robot.reset_noise:
            qpos, qvel = self.physics.qpos, self.physics.qvel
            qpos += mask * self._draw_uniform(qpos, noise)
            qvel += mask * torch.empty_like(qvel).normal_(std=noise, generator=self._random)
        position = self.physics.qpos[:, : self.robot.goal_size]
        position.copy_(torch.where(mask, self._draw_point(start_cell), position))
        self.goal = torch.where(mask, self._draw_point(goal_cell), self.goal)
        if self.difficulty < 1:
            self.goal = torch.where(mask, self._draw_goal_near(position.float()), self.goal)
        self._state = torch.where(mask, self._read_state(), self._state)
        if self._contact_forces:
            self._forces = self._forces.masked_fill(mask, 0)
        if self._stagger:
            self._clock = self._clock % self.config.episode_steps
        else:
            self._clock = self._clock.masked_fill(mask, 0)
        return self._observe(diverged=torch.zeros_like(mask), truncated=torch.zeros_like(mask))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if limit := self.robot.speed_limit:
            self.physics.qvel.clamp_(-limit, limit)
        diverged = self.physics.step(tensordict.get("action").detach())[:, None]
        state = self._read_state()
        diverged = diverged | ~state.isfinite().all(-1, keepdim=True)
        self.divergences += diverged.sum()
        self._state = torch.where(diverged, self._state, state)
        if self._contact_forces:
            forces = self.physics.external_forces[:, 1 : 1 + self.robot.contact_bodies]
            self._forces = torch.where(
                diverged, self._forces, forces.flatten(1).clamp(-1, 1).float()
            )
        self._clock = self._clock + 1
        result = self._observe(diverged, diverged | (self._clock >= self.config.episode_steps))

        position = result.get("achieved_goal")
        reached = self._within_reach(position, self.goal) & ~diverged
        if self._pairs is None:
            draw = self._draw_goal_near if self.difficulty < 1 else self._draw_goal_away_from
            self.goal = torch.where(reached, draw(position), self.goal)
        else:
            reached, self._paid = reached & ~self._paid, reached | self._paid
        return result.set("reward", reached.float())

    def _read_state(self) -> Tensor:
        return torch.cat([self.physics.qpos, self.physics.qvel], dim=-1).float()

    def _observe(self, diverged: Tensor, truncated: Tensor) -> TensorDictBase:
        goal_size = self.robot.goal_size
        values = {
            "observation": self._state[:, self.robot.observed_from :].clone(),
            "achieved_goal": self._state[:, :goal_size].clone(),
            "desired_goal": self.goal.clone(),
            "diverged": diverged,
            "done": truncated.clone(),
            "terminated": torch.zeros_like(truncated),
            "truncated": truncated,
        }
        if self._contact_forces:
            values["contact_forces"] = self._forces.clone()
        return TensorDict(values, self.batch_size, device=self.device)

    def _within_reach(self, position: Tensor, goal: Tensor) -> Tensor:
        return (position - goal).norm(dim=-1, keepdim=True) <= self.robot.goal_radius

    def _draw_index(self, count: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(count, shape, generator=self._random, device=self.device)

    def _draw_point(self, cell: Tensor) -> Tensor:
        centre = self._cells[cell]
        return centre + self._draw_uniform(centre, self._jitter)

    def _draw_uniform(self, like: Tensor, limit: float) -> Tensor:
        return torch.empty_like(like).uniform_(-limit, limit, generator=self._random)

    def _draw_goal_away_from(self, position: Tensor) -> Tensor:
        cells = self._draw_index(len(self._cells), (len(position), _GOAL_DRAWS))
        goals = self._draw_point(cells)  # [worlds, draws, 2]
        first_far = self._within_reach(position[:, None], goals).byte().argmin(1, keepdim=True)
        return goals.take_along_dim(first_far, dim=1)[:, 0]

    def _draw_goal_near(self, position: Tensor) -> Tensor:
        cells = self._draw_index(len(self._cells), (len(position), _NEAR_GOAL_DRAWS))
        goals = self._draw_point(cells)
        distance = (goals - position[:, None]).norm(dim=-1, keepdim=True)
        distance = distance.masked_fill(distance <= self.robot.goal_radius, torch.inf)
        nearest = distance.argsort(dim=1)[:, : max(1, int(self.difficulty * _NEAR_GOAL_DRAWS))]
        # The earliest draw among the nearest is a uniform choice of them. A reached one never is.
        nearest = nearest.masked_fill(distance.gather(1, nearest).isinf(), _NEAR_GOAL_DRAWS - 1)
        return goals.take_along_dim(nearest.amin(1, keepdim=True), dim=1)[:, 0]


def build_env(
    config: EnvConfig,
    num_envs: int,
    device: torch.device | str,
    seed: int | None = None,
    **options: Any,
) -> GoalEnv:
    """A `MazeEnv` with these options, unless the robot is a Gymnasium environment."""
    if not config.gymnasium_id:
        return MazeEnv(config, num_envs, device, seed, **options)
    from mirage_tl.envs.gymnasium_env import GymnasiumEnv  # slow to import

    return GymnasiumEnv(config, robot_of(measured(config)), num_envs, device, seed)


def measured(config: EnvConfig) -> EnvConfig:
    """With the `sizes` of a robot of the user's own, so that its agent loads without its source."""
    if isinstance(body := config.robot, str) or body.sizes:
        return config
    if body.gymnasium:
        from mirage_tl.envs.gymnasium_env import Goals

        sizes = Goals(config).sizes
    else:
        robot = robot_of(config)
        sizes = robot.observation_size, robot.goal_size, robot.action_size
    return config.model_copy(update={"robot": body.model_copy(update={"sizes": sizes})})


def make_env(
    maze: str | Path | Sequence[Any] | None = "umaze",
    num_envs: int = 1,
    *,
    device: torch.device | str | None = None,
    seed: int | None = None,
    contact_forces: bool = False,
    **options: Any,
) -> GoalEnv:
    """A batch of environments with exact physics, from a maze's name, file or rows.

    `options` are the other `env` settings, such as `backend="warp"` or `"mujoco"`. Without a
    `device`, a GPU is used if there is one and the back end can run on it.
    """
    config = validated(EnvConfig, {"maze": maze, **options})
    device = device or default_device(config.backend)
    return build_env(config, num_envs, device, seed, contact_forces=contact_forces)


def default_device(backend: str | None) -> str:
    return "cuda" if backend in (None, "warp") and torch.cuda.is_available() else "cpu"
