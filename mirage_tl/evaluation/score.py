"""The paper's score: goals an episode, with deterministic actions on the exact physics."""

import math
from typing import Any

from tensordict import TensorDict
from torchrl.envs import TransformedEnv

from mirage_tl.agent import Agent
from mirage_tl.config import EnvConfig
from mirage_tl.envs.maze_env import build_env
from mirage_tl.evaluation.episodes import play
from mirage_tl.evaluation.stock import play_stock
from mirage_tl.settings import validated


def evaluate(
    agent: Agent, episodes: int, seed: int, backend: str | None = None, progress: bool = False
) -> TensorDict:
    """Plays episodes on a back end of ours, or in the stock environment for `gymnasium`."""
    if backend == "gymnasium":
        if not agent.run.config.env.gymnasium_id:
            return play_stock(agent, episodes, seed, progress)
        backend = None  # such a robot is always played in its own environment
    played = play(scoring_env(agent, episodes, seed, backend), agent.actor, progress)
    goals_move_on = agent.run.config.evaluation.apart is None
    return played.exclude("ended_at_goal") if goals_move_on else played


def scoring_env(agent: Agent, worlds: int, seed: int, backend: str | None = None) -> TransformedEnv:
    config = validated(EnvConfig, agent.run.config.env.model_dump() | {"backend": backend})
    forces, apart = "contact_forces" in agent.actor.in_keys, agent.run.config.evaluation.apart
    env = build_env(config, worlds, agent.device, seed, contact_forces=forces, apart=apart)
    return TransformedEnv(env, agent.make_transforms())


def summarise(episodes: TensorDict) -> dict[str, Any]:
    goals = episodes["goals"].double()
    any_goal = float((goals > 0).double().mean())
    metrics: dict[str, Any] = {
        "goals_mean": float(goals.mean()),
        "goals_std": float(goals.std(correction=min(1, len(goals) - 1))),
        "any_goal": any_goal,
        "success": any_goal,  # of the goal that an episode starts with
        "fallen": float(episodes["fallen"].double().mean()),
        "episodes": len(goals),
    }
    if "ended_at_goal" in episodes:
        metrics["ended_at_goal"] = float(episodes["ended_at_goal"].double().mean())
    if "diverged" in episodes:
        metrics["diverged"] = int(episodes["diverged"].sum())
    if "task" in episodes:
        tasks = episodes["task"]
        metrics["success_by_task"] = [float(goals[tasks == task].mean()) for task in tasks.unique()]
        metrics["steps_mean"] = float(episodes["steps"].double().mean())
    return metrics


def headline(metrics: dict[str, Any]) -> str:
    error = metrics["goals_std"] / math.sqrt(metrics["episodes"])
    diverged = f" {metrics['diverged']} diverged." if metrics.get("diverged") else ""
    if "ended_at_goal" in metrics:
        return (
            f"Of {metrics['episodes']} episodes, {metrics['success']:.1%} reached their goal, "
            f"{metrics['ended_at_goal']:.1%} ended at it and {metrics['fallen']:.1%} ended "
            f"fallen.{diverged}"
        )
    return (
        f"{metrics['goals_mean']:.2f} ± {error:.2f} goals an episode (mean ± standard error). "
        f"Of {metrics['episodes']} episodes, {metrics['any_goal']:.1%} reached a goal and "
        f"{metrics['fallen']:.1%} ended fallen.{diverged}"
    )
