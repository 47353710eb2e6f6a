"""Environment steps a second, beside the bare simulator.

Each contender replays the shipped agent's actions from the same starts, so all do the same physics.
"""

from functools import partial

import mujoco
import numpy as np
import torch
from mujoco.rollout import Rollout
from torchrl.envs import TransformedEnv

import mirage_tl
from benchmarks.measure import now, side_by_side
from mirage_tl.maze.env import build_model
from mirage_tl.maze.reference import make_reference_env
from mirage_tl.maze.task import MazeTask

# By the number of environments.
STEPS = {"cpu": {16: 400, 256: 60, 4096: 10}, "cuda": {256: 60, 4096: 60, 16384: 40}}


class Replay:
    def __init__(self, num_envs, steps, device, integrator="exact"):
        self.num_envs, self.device, self.integrator = num_envs, device, integrator
        self.agent = mirage_tl.load("umaze", device)
        env = self.transformed()
        with torch.no_grad():
            rollout = env.rollout(steps, self.agent.actor)
        self.actions = rollout["action"].unbind(1)
        self.commands = env.transform.inv(rollout)["action"].unbind(1)
        self.starts = torch.cat([rollout["achieved_goal"][:, 0], rollout["observation"][:, 0]], 1)

    def env(self):
        env = mirage_tl.make_env("umaze", self.num_envs, device=self.device, seed=0)
        env.set_integrator(self.integrator)
        return env

    def transformed(self):
        return TransformedEnv(self.env(), self.agent.make_transforms())

    def _rate(self, elapsed):
        return {"steps_per_second": self.num_envs * len(self.actions) / elapsed}

    def in_env(self, make, actions):
        env = make()
        env.step(env.reset().set("action", actions[0]))  # Warp captures its step
        env.set_seed(0)
        state, start = env.reset(), now()
        for action in actions:
            _, state = env.step_and_maybe_reset(state.set("action", action))
        return self._rate(now() - start)

    def in_rollout(self):
        model = make_reference_env(MazeTask()).unwrapped.model
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)  # faster, and the same
        data = [mujoco.MjData(model) for _ in range(torch.get_num_threads())]
        state = np.pad(self.starts.numpy(), ((0, 0), (1, 0)))  # the time comes first
        with Rollout(nthread=len(data)) as pool:
            start = now()
            for command in self.commands:
                control = np.repeat(command.numpy()[:, None], 5, axis=1)
                state = pool.rollout(model, data, state, control)[0][:, -1]
            return self._rate(now() - start)

    def in_warp(self):
        """One captured graph of five physics steps, launched once for each action."""
        import mujoco_warp as mjw
        import warp as wp

        task = MazeTask()
        model = build_model(task.make_robot(), task.layout)
        if self.integrator == "euler":
            model.opt.integrator = mujoco.mjtIntegrator.mjINT_EULER
        room = {"nconmax": task.max_contacts, "njmax": task.max_constraints}
        data, model = mjw.make_data(model, self.num_envs, **room), mjw.put_model(model)
        with wp.ScopedCapture() as capture:
            for _ in range(5):
                mjw.step(model, data)
        qpos, control = wp.to_torch(data.qpos), wp.to_torch(data.ctrl)

        def replay(commands):
            mjw.reset_data(model, data)
            qpos.copy_(self.starts[:, : qpos.shape[1]])
            start = now()
            for command in commands:
                control.copy_(command)
                wp.capture_launch(capture.graph)
            return now() - start

        replay(self.commands[:1])  # the first launch uploads the graph
        return self._rate(replay(self.commands))


def stepping(device):
    for num_envs, steps in STEPS[device].items():
        replay = Replay(num_envs, steps, device)
        contenders = {
            "bare simulator": replay.in_rollout if device == "cpu" else replay.in_warp,
            "make_env": partial(replay.in_env, replay.env, replay.commands),
            "with transforms": partial(replay.in_env, replay.transformed, replay.actions),
        }
        yield (
            f"{num_envs} environments",
            side_by_side(contenders, rounds=5 if device == "cpu" else 1),
        )
