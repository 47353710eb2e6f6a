"""Running a policy in a batched environment."""

from collections.abc import Callable, Iterator, Sequence

import torch
from tensordict import NestedKey, TensorDict
from torchrl.envs import EnvBase
from tqdm import trange

from mirage_tl.data.trajectories import diverged

_ROUTE = {"positions": "achieved_goal", "targets": "desired_goal", "subgoals": "subgoal"}


def transitions(env: EnvBase, policy: Callable[[TensorDict], TensorDict]) -> Iterator[TensorDict]:
    """One [envs] transition after another, without end. Finished environments are reset."""
    with torch.no_grad():
        state = env.reset()
    while True:
        with torch.no_grad():
            transition, state = env.step_and_maybe_reset(policy(state))
        yield transition


def take(stream: Iterator[TensorDict], steps: int, keys: Sequence[NestedKey]) -> TensorDict:
    """A [envs, steps] rollout of the next transitions, with those of the keys that they have."""
    return torch.stack([next(stream).select(*keys, strict=False) for _ in range(steps)], dim=1)


def play(
    env: EnvBase, actor: Callable[[TensorDict], TensorDict], steps: int, progress: bool = False
) -> TensorDict:
    """One episode of at most `steps` in each environment.

    Returns `goals`, `ended_at_goal`, `diverged` and the last `observation` for each. If states have
    positions, it adds the `positions`, `targets` and `subgoals` as [envs, steps, goal].
    """
    stream, route = transitions(env, actor), []
    goals = torch.zeros(env.batch_size, device=env.device)
    failed = torch.zeros_like(goals, dtype=torch.bool)
    playing, at_goal = ~failed, failed.clone()
    for _ in trange(steps, desc="evaluation", disable=not progress):
        step = next(stream)
        after = step["next"]
        failed |= diverged(after)[:, 0] & playing
        goals += after["reward"][:, 0] * playing
        at_goal = torch.where(playing, after.get("at_goal", after["reward"] > 0)[:, 0], at_goal)
        playing &= ~after["done"][:, 0]
        if "achieved_goal" in step:
            route.append(torch.stack([step.get(k, step["desired_goal"]) for k in _ROUTE.values()]))
    episodes = {"goals": goals.long(), "ended_at_goal": at_goal, "diverged": failed}
    if route:
        episodes |= dict(zip(_ROUTE, torch.stack(route, dim=2), strict=True))
    return TensorDict(episodes | {"observation": after["observation"]}, env.batch_size).cpu()
