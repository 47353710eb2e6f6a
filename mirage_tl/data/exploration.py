"""Collecting trajectories with the explorer, which needs no map and no download."""

import torch
from tensordict import TensorDict
from tqdm import tqdm

from mirage_tl.data.rollouts import take, transitions
from mirage_tl.data.trajectories import STATE, from_rollout
from mirage_tl.models.ppo import Explorer
from mirage_tl.runs import Run


def explore(run: Run, device: torch.device, progress: bool = True) -> TensorDict:
    """Episodes of wandering along random headings on the exact physics, each cut at a fall."""
    config = run.config.collect
    explorer = Explorer.from_run(run).to(device)
    env = explorer.make_env(run, config.num_envs)
    env.transform[0] = explorer.headings(run)  # whatever its task was: they lead to new places
    actor = explorer.deterministic_actor()

    def wander(state: TensorDict) -> TensorDict:
        action = actor(state)["action"]
        return state.set("action", action + config.noise * torch.randn_like(action))

    # The inverse transform turns the actor's body-frame actions into the motors' commands.
    stream = map(env.transform.inv, transitions(env, wander))
    keys = [*STATE, "action", *(("next", key) for key in (*STATE, "done", "diverged"))]
    with tqdm(stream, "trajectories", config.steps, unit="step", disable=not progress) as bar:
        rollout = take(iter(bar), config.steps, keys)
    return from_rollout(rollout)
