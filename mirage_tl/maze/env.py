"""The batched maze environment, with the rules of Gymnasium-Robotics' continuing ant maze."""

from copy import copy
from typing import Any, Self

import mujoco
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Unbounded

from mirage_tl.envs.base import GoalEnv, Integrator
from mirage_tl.envs.physics import ContactPhysics, Physics, ThreadedPhysics
from mirage_tl.envs.robots import Robot
from mirage_tl.errors import InputError, SimulationError
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.scene import build_model

# A new goal is the first of these draws that is not already reached. All fail less than once in
# 10⁸ times in the smallest maze, and a fixed count keeps the step free of host synchronisation.
_GOAL_DRAWS = 8
_NEAR_GOAL_DRAWS = 64  # below the full difficulty, a goal is one of the nearer of these
# Staggered clocks share this many phases, so that most steps need no reset.
_CLOCK_PHASES = 10
_TELEPORT_REACH = 0.375  # cells from an entrance's centre
_FEW_DIVERGENCES = 8


class MazeEnv(GoalEnv):
    """Robots in separate copies of a maze, each sent to one random goal after another.

    Reaching a goal pays 1. As in the reference environment, that step's observation still shows the
    goal that was reached, and the next step's shows the new one. Only the time limit ends an
    episode, unless the environment diverges: then the step repeats its last observation, pays
    nothing, is marked `diverged` and `truncated`, and counts towards `divergences`. So does a robot
    that is thrown out of the maze. Once half of all episodes end so, a reset raises
    `SimulationError`.

    An action in [-1, 1] spans each actuator's control range. As in OGBench, a teleport shows on the
    step after its entrance was reached, and that step is marked `teleported`.

    With `stagger`, the environments' time limits are spread out, and a reset leaves the clock
    running. With a `difficulty` below 1, goals are drawn from that share of them that lies nearest.
    With `apart`, an episode has one goal, which pays once, and lies as `Maze.far_pairs` says.
    `warp_room` is Warp's room for contacts and for constraint rows, in each environment.
    """

    def __init__(
        self,
        robot: Robot,
        maze: Maze,
        num_envs: int,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        stagger: bool = False,
        contact_forces: bool = False,
        apart: float | None = None,
        episode_steps: int = 1000,
        backend: str | None = None,
        warp_room: tuple[int, int] = (48, 160),
    ) -> None:
        if torch.device(device).type not in ("cpu", "cuda"):
            raise InputError(f"MuJoCo runs on the CPU or on CUDA, not on {device}: choose the cpu")
        model = build_model(robot, maze)
        super().__init__(robot.specs, num_envs, device)
        self.robot, self.maze, self.episode_steps = robot, maze, episode_steps
        self._model, self._simulator = model, (backend, warp_room)
        self._widths = model.nq, model.nv
        exact, euler = int(model.opt.integrator), int(mujoco.mjtIntegrator.mjINT_EULER)
        self._integrators = {"exact": exact, "euler": euler if robot.bears_euler else exact}
        self.integrator: Integrator = "exact"
        self._contact_forces = contact_forces
        self.physics = self._make_physics()
        low, high = self._tensor(model.actuator_ctrlrange.T)
        self._control_middle, self._control_reach = (high + low) / 2, (high - low) / 2
        self._cells = self._tensor(maze.centres(maze.floor))
        self._entrances = self._tensor(maze.centres(maze.mask(maze.entrances)))
        self._exits = self._tensor(maze.centres(maze.mask(maze.exits)))
        walls = self._tensor(maze.centres(maze.walls))
        self._bounds = walls.amin(0) - maze.cell, walls.amax(0) + maze.cell
        self._random = torch.Generator(self.device)
        self._set_seed(seed)
        self._stagger = stagger
        self._pairs = None
        if apart is not None:
            self._pairs = torch.tensor(maze.far_pairs(apart), device=self.device)
        self._paid = torch.zeros(num_envs, 1, dtype=torch.bool, device=self.device)

        self.goal = torch.zeros(num_envs, self.robot.goal_size, device=self.device)
        self.divergences = torch.zeros((), dtype=torch.long, device=self.device)
        self._steps = 0
        self._teleported = torch.zeros_like(self._paid)
        self._state = self._read_state()
        self._forces = torch.zeros(num_envs, self.robot.contact_size, device=self.device)
        self._clock = torch.zeros(num_envs, 1, dtype=torch.long, device=self.device)
        if stagger:
            phase = torch.arange(num_envs, device=self.device)[:, None] % _CLOCK_PHASES
            self._clock += phase * episode_steps // _CLOCK_PHASES
        if contact_forces:
            forces = Unbounded(self._forces.shape, device=self.device)
            self.observation_spec["contact_forces"] = forces
        if maze.entrances:
            self.observation_spec["teleported"] = self.observation_spec["at_goal"].clone()

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def _make_physics(self) -> Physics:
        model, (backend, warp_room) = copy(self._model), self._simulator
        num_envs, on_cpu = self.batch_size[0], self.device.type == "cpu"
        backend = backend or ("mujoco" if on_cpu else "warp")
        if backend == "warp":
            from mirage_tl.envs.warp_physics import WarpPhysics  # slow to import

            options = *warp_room, self._contact_forces
            return WarpPhysics(model, num_envs, self.robot.frame_skip, self.device, *options)
        if not on_cpu:
            raise InputError(f"the mujoco backend runs on the CPU, not on {self.device}: use warp")
        physics = ContactPhysics if self._contact_forces else ThreadedPhysics
        return physics(model, num_envs, self.robot.frame_skip)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"physics": [each.clone() for each in self.physics.state]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.physics = self._make_physics()
        self.physics.set_integrator(self._integrators[self.integrator])
        for live, saved in zip(self.physics.state, state["physics"], strict=True):
            live.copy_(saved)

    def to(self, device: torch.device | str | int) -> Self:
        """A simulation stays on the device that it was made on."""
        device = torch.device(device)
        if device.type != self.device.type or device.index not in (None, self.device.index or 0):
            raise InputError(
                f"this environment simulates on {self.device}: make another with device='{device}'"
            )
        return self

    def set_integrator(self, integrator: Integrator) -> None:
        """Switches to Euler steps, which are 4 times cheaper, if the robot `bears_euler`."""
        if integrator != self.integrator:
            self.physics.set_integrator(self._integrators[integrator])
            self.integrator = integrator

    def _set_seed(self, seed: int | None) -> None:
        self._random.manual_seed(int(torch.randint(2**62, ())) if seed is None else seed)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        episodes = self.batch_size[0] * max(1, self._steps / self.episode_steps)
        if (count := int(self.divergences)) > max(_FEW_DIVERGENCES, episodes / 2):
            raise SimulationError(
                f"the physics of {self.robot} diverged {count} times in {self._steps} steps of "
                f"{self.batch_size[0]} environments: try a smaller timestep, or another integrator"
            )
        mask = self._reset_mask(tensordict)
        self._teleported = self._teleported & ~mask
        cells = len(self._cells)
        goal_cell = self._draw_index(cells, self.batch_size)
        start_cell = (goal_cell + 1 + self._draw_index(cells - 1, self.batch_size)) % cells
        if self._pairs is not None:
            start_cell, goal_cell = self._pairs[
                self._draw_index(len(self._pairs), self.batch_size)
            ].T
            self._paid = self._paid & ~mask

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
            self._clock = self._clock % self.episode_steps
        else:
            self._clock = self._clock.masked_fill(mask, 0)
        return self._observe(*(torch.zeros_like(mask) for _ in range(3)))

    def _advance(self, action: Tensor, moving: Tensor | None) -> TensorDictBase:
        if moving is None:
            return self._advance_all(action)
        waiting = ~moving
        memory = ("goal", "_state", "_forces", "_clock", "_paid", "_teleported")
        before = {name: getattr(self, name)[waiting] for name in memory}
        physics, divergences = [each[waiting] for each in self.physics.state], self.divergences
        result = self._advance_all(action.masked_fill(waiting[:, None], 0))
        for name, rows in before.items():
            setattr(self, name, getattr(self, name).index_put((waiting,), rows))
        for live, rows in zip(self.physics.state, physics, strict=True):
            live[waiting] = rows
        self.divergences = divergences + result["diverged"][moving].sum()
        return result

    def _advance_all(self, action: Tensor) -> TensorDictBase:
        physics, (low, high) = self.physics, self._bounds
        control = torch.addcmul(self._control_middle, action.clamp(-1, 1), self._control_reach)
        diverged = physics.step(self.robot.drive(control, physics.qpos, physics.qvel))[:, None]
        state = self._read_state()
        escaped = ((state[:, :2] < low) | (state[:, :2] > high)).any(-1, keepdim=True)
        diverged = diverged | escaped | ~state.isfinite().all(-1, keepdim=True)
        self._steps += 1
        self.divergences = self.divergences + diverged.sum()
        self._state = torch.where(diverged, self._state, state)
        if self._contact_forces:
            forces = self.physics.external_forces[:, 1 : 1 + self.robot.contact_bodies]
            self._forces = torch.where(
                diverged, self._forces, forces.flatten(1).clamp(-1, 1).float()
            )
        self._clock = self._clock + 1
        position = self._state[:, : self.robot.goal_size]
        reached = self._within_reach(position, self.goal) & ~diverged
        result = self._observe(reached, diverged, diverged | (self._clock >= self.episode_steps))

        if self._pairs is None:
            draw = self._draw_goal_near if self.difficulty < 1 else self._draw_goal_away_from
            self.goal = torch.where(reached, draw(position), self.goal)
        else:
            reached, self._paid = reached & ~self._paid, reached | self._paid
        if self.maze.entrances:
            self._teleport(position)
        return result.set("reward", reached.float())

    def _teleport(self, position: Tensor) -> None:
        distance = (position[:, None] - self._entrances).norm(dim=-1).amin(1, keepdim=True)
        self._teleported = distance <= _TELEPORT_REACH * self.maze.cell
        exits = self._exits[self._draw_index(len(self._exits), self.batch_size)]
        xy = self.physics.qpos[:, :2]
        xy.copy_(torch.where(self._teleported, exits, xy))

    def _read_state(self) -> Tensor:
        return torch.cat([self.physics.qpos, self.physics.qvel], dim=-1).float()

    def _observe(self, at_goal: Tensor, diverged: Tensor, truncated: Tensor) -> TensorDictBase:
        goal_size = self.robot.goal_size
        values = {
            "observation": self.robot.observe(*self._state.split(self._widths, dim=-1)),
            "achieved_goal": self._state[:, :goal_size].clone(),
            "desired_goal": self.goal.clone(),
            "at_goal": at_goal,
            "diverged": diverged,
            "done": truncated.clone(),
            "terminated": torch.zeros_like(truncated),
            "truncated": truncated,
        }
        if self._contact_forces:
            values["contact_forces"] = self._forces.clone()
        if self.maze.entrances:
            values["teleported"] = self._teleported
        return TensorDict(values, self.batch_size, device=self.device)

    def _within_reach(self, position: Tensor, goal: Tensor) -> Tensor:
        return (position - goal).norm(dim=-1, keepdim=True) <= self.robot.goal_radius

    def _draw_index(self, count: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(count, shape, generator=self._random, device=self.device)

    def _draw_point(self, cell: Tensor) -> Tensor:
        centre = self._cells[cell]
        return centre + self._draw_uniform(centre, self.maze.jitter)

    def _draw_uniform(self, like: Tensor, limit: float) -> Tensor:
        return torch.empty_like(like).uniform_(-limit, limit, generator=self._random)

    def _draw_goal_away_from(self, position: Tensor) -> Tensor:
        cells = self._draw_index(len(self._cells), (len(position), _GOAL_DRAWS))
        goals = self._draw_point(cells)  # [envs, draws, 2]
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
