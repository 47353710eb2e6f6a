"""Playing whole episodes in the batched environment."""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torchrl.envs import TransformedEnv
from tqdm import trange

from mirage_tl.data.rollouts import transitions

_ROUTE = {"positions": "achieved_goal", "targets": "desired_goal", "subgoals": "subgoal"}


def play(
    env: TransformedEnv, actor: Callable[[TensorDict], TensorDict], progress: bool = False
) -> TensorDict:
    """One episode in each world. One that diverges or ends early keeps the goals it had by then.

    Returns `goals`, `fallen` (at the end), `ended_at_goal` and `diverged` as [worlds], and
    `positions`, `targets` and `subgoals` as [worlds, steps, 2].
    """
    maze_env = env.base_env
    stream = transitions(env, actor)
    goals = torch.zeros(env.batch_size, device=env.device)
    diverged = torch.zeros_like(goals, dtype=torch.bool)
    playing, at_goal = ~diverged, diverged.clone()
    route = []
    for _ in trange(maze_env.config.episode_steps, desc="evaluation", disable=not progress):
        step = next(stream)
        after = step["next"]
        diverged |= after["diverged"][:, 0] & playing
        goals += after["reward"][:, 0] * playing
        gap = (after["achieved_goal"] - after["desired_goal"]).norm(dim=-1)
        at_goal = torch.where(playing, gap <= maze_env.robot.goal_radius, at_goal)
        playing &= ~after["done"][:, 0]
        route.append(torch.stack([step[key] for key in _ROUTE.values()]))
    episodes = {
        "goals": goals.long(),
        "fallen": maze_env.robot.has_fallen(after["observation"])[:, 0],
        "ended_at_goal": at_goal,
        "diverged": diverged,
        **dict(zip(_ROUTE, torch.stack(route, dim=2), strict=True)),
    }
    return TensorDict(episodes, env.batch_size).cpu()
