"""How soon `Agent.act` and the command answer."""

import statistics
import subprocess
import sys
from functools import partial

import torch
from torchrl.envs import TransformedEnv

import mirage_tl
from benchmarks.measure import seconds, side_by_side


def acting(agent, observations):
    agent.reset()
    times = [seconds(partial(agent.act, observation)) for observation in observations]
    return {"milliseconds": 1000 * statistics.median(times)}


def helping():
    command = [sys.executable, "-m", "mirage_tl", "--help"]
    job = partial(subprocess.run, command, check=True, capture_output=True)
    return {"milliseconds": 1000 * seconds(job)}


def latencies(device):
    """The observations are those of the agent's own walk."""
    agent = mirage_tl.load("umaze", device)
    env = TransformedEnv(mirage_tl.make_env("umaze", 256, device=device), agent.make_transforms())
    with torch.no_grad():
        walk = env.rollout(100, agent.actor).cpu()
    cases = {"act, one": walk[0].unbind(0), "act, 256": walk.unbind(1)}
    contenders = {name: partial(acting, agent, [s.numpy() for s in c]) for name, c in cases.items()}
    yield "umaze", side_by_side(contenders | {"--help": helping}, rounds=5)
