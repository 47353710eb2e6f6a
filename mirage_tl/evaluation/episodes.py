"""Playing whole episodes in the batched environment."""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torchrl.envs import TransformedEnv
from tqdm import trange

from mirage_tl.data.rollouts import transitions


def play(
    env: TransformedEnv, actor: Callable[[TensorDict], TensorDict], progress: bool = False
) -> TensorDict:
    """One episode in each world. One that diverges or ends early keeps the goals it had by then.

    Returns `goals`, `fallen` (at the end), `ended_at_goal` and `diverged` as [worlds], and
    `positions` and `targets` as [worlds, steps, 2].
    """
    maze_env = env.base_env
    stream = transitions(env, actor)
    goals = torch.zeros(env.batch_size, device=env.device)
    diverged = torch.zeros_like(goals, dtype=torch.bool)
    playing, at_goal = ~diverged, diverged.clone()
    positions, targets = [], []
    for _ in trange(maze_env.config.episode_steps, desc="evaluation", disable=not progress):
        step = next(stream)
        after = step["next"]
        diverged |= after["diverged"][:, 0] & playing
        goals += after["reward"][:, 0] * playing
        gap = (after["achieved_goal"] - after["desired_goal"]).norm(dim=-1)
        at_goal = torch.where(playing, gap <= maze_env.robot.goal_radius, at_goal)
        playing &= ~after["done"][:, 0]
        positions.append(step["achieved_goal"])
        targets.append(step["desired_goal"])
    episodes = {
        "goals": goals.long(),
        "fallen": maze_env.robot.has_fallen(after["observation"])[:, 0],
        "ended_at_goal": at_goal,
        "diverged": diverged,
        "positions": torch.stack(positions, dim=1),
        "targets": torch.stack(targets, dim=1),
    }
    return TensorDict(episodes, env.batch_size).cpu()
