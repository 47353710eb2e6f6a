"""Times the environment, the transforms and `Agent.act`, beside the bare simulator.

    .venv/bin/python scripts/benchmark.py > docs/results/speed.json

Every row replays the shipped agent's actions from the same starts, so all do the same physics.
"""

import json
import statistics
import time
from functools import partial

import mujoco
import numpy as np
import torch
from mujoco.rollout import Rollout
from torchrl.envs import TransformedEnv

import mirage_tl
from mirage_tl.config import EnvConfig
from mirage_tl.evaluation.stock import make_stock_env

REPEATS = 3
STEPS = {16: 400, 256: 60, 4096: 12}  # by number of worlds


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def replay_in_env(env, actions):
    env.set_seed(0)
    state = env.reset()
    for action in actions:
        _, state = env.step_and_maybe_reset(state.set("action", action))


def replay_in_rollout(model, starts, commands):
    threads = torch.get_num_threads()
    data = [mujoco.MjData(model) for _ in range(threads)]
    state = starts
    with Rollout(nthread=threads) as pool:
        for command in commands:
            control = np.repeat(command.numpy()[:, None], 5, axis=1)
            state = pool.rollout(model, data, state, control)[0][:, -1]


def stepping(agent, worlds, steps):
    make_env = partial(mirage_tl.make_env, "umaze", worlds, backend="mujoco", seed=0)
    transformed = TransformedEnv(make_env(), agent.make_transforms())
    rollout = transformed.rollout(steps, agent.actor)
    actions = rollout["action"].unbind(1)
    commands = transformed.transform.inv(rollout)["action"].unbind(1)
    first = rollout[:, 0]
    starts = torch.cat([torch.zeros(worlds, 1), first["achieved_goal"], first["observation"]], 1)
    model = make_stock_env(EnvConfig()).unwrapped.model
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)  # faster, and the same
    jobs = {
        "mujoco.rollout": partial(replay_in_rollout, model, starts.numpy(), commands),
        "make_env": partial(replay_in_env, make_env(), commands),
        "make_env with transforms": partial(replay_in_env, transformed, actions),
    }
    rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(REPEATS)]
    return {
        name: round(worlds * steps / statistics.median(each[name] for each in rounds))
        for name in jobs
    }


def acting(agent, batch):
    state = mirage_tl.make_env("umaze", max(batch, 1), backend="mujoco", seed=0).reset()
    observation = (state if batch else state[0]).numpy()
    agent.reset()
    times = [seconds(partial(agent.act, observation)) for _ in range(1000)]
    return round(1000 * statistics.median(times), 3)


if __name__ == "__main__":
    agent = mirage_tl.load("umaze")
    results = {
        "threads": torch.get_num_threads(),
        "steps_per_second": {n: stepping(agent, n, steps) for n, steps in STEPS.items()},
        "act_milliseconds": {"single": acting(agent, 0), "batch of 256": acting(agent, 256)},
    }
    print(json.dumps(results, indent=2))
