"""The score: goals an episode, with deterministic actions on the exact physics."""

import math
from copy import copy
from typing import Annotated, Any

from pydantic import Field
from tensordict import TensorDict
from torchrl.envs import TransformedEnv

from mirage_tl.agent import Agent
from mirage_tl.data.rollouts import play
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.reference import play_reference
from mirage_tl.maze.task import MazeTask
from mirage_tl.models.policy import with_transforms
from mirage_tl.parts.base import Part
from mirage_tl.parts.values import Count, Fraction

MAX_EPISODES = 2**14  # they are played at once, and their routes are kept


class Evaluation(Part):
    """How a run's agent is scored."""

    episodes: Annotated[Count, Field(le=MAX_EPISODES)] = 256
    """Episodes to score."""
    apart: Fraction | None = None
    """If set, an episode has one goal. The way to its cell is at least this share of the longest
    between any two cells: 1 is from end to end."""

    def check(self, task_layout: Maze | None) -> None:
        if self.apart and task_layout is None:
            raise InputError("evaluation.apart above 0 needs a maze's cells")

    def env(self, agent: Agent, task: Task, num_envs: int, seed: int) -> TransformedEnv:
        """The task's environments under the agent's transforms."""
        forces = "contact_forces" in agent.actor.in_keys
        env = task.env(num_envs, agent.device, seed, contact_forces=forces, apart=self.apart)
        return with_transforms(env, agent.make_transforms())

    def play(
        self,
        agent: Agent,
        task: Task,
        seed: int,
        backend: str | None = None,
        progress: bool = False,
    ) -> TensorDict:
        """The episodes, as `data.rollouts.play` gives them, and whether each ended `fallen`.

        In a maze, `backend` replaces the task's own. `gymnasium` is the reference environment.
        """
        if hasattr(task, "play"):  # it has a protocol of its own
            return task.play(agent, self.episodes, seed, progress)
        if isinstance(task, MazeTask):
            if backend == "gymnasium":
                return play_reference(agent, task, self.episodes, seed, self.apart, progress)
            task = copy(task)
            task.backend = backend  # type: ignore[assignment]
        env = self.env(agent, task, self.episodes, seed)
        played = play(env, agent.actor, task.episode_steps, progress)
        played["fallen"] = agent.robot.has_fallen(played["observation"])[:, 0]
        goals_move_on = self.apart is None and isinstance(task, MazeTask)
        return played.exclude("ended_at_goal") if goals_move_on else played


def summarise(episodes: TensorDict | None) -> dict[str, Any]:
    if episodes is None:
        return {"episodes": 0}
    goals = episodes["goals"].double()
    any_goal = float((goals > 0).double().mean())
    metrics: dict[str, Any] = {
        "goals_mean": float(goals.mean()),
        "goals_std": float(goals.std(correction=min(1, len(goals) - 1))),
        "any_goal": any_goal,
        "success": any_goal,  # of the goal that an episode starts with
        "episodes": len(goals),
    }
    for name in filter(episodes.__contains__, ("fallen", "ended_at_goal")):
        metrics[name] = float(episodes[name].double().mean())
    if "diverged" in episodes:
        metrics["diverged"] = int(episodes["diverged"].sum())
    if "task" in episodes:
        tasks = episodes["task"]
        metrics["success_by_task"] = [float(goals[tasks == task].mean()) for task in tasks.unique()]
        metrics["steps_mean"] = float(episodes["steps"].double().mean())
    return metrics


def headline(metrics: dict[str, Any]) -> str:
    if not metrics["episodes"]:
        return (
            "Not scored, since the run has no environment: `mirage-tl eval RUN --env ID` scores it."
        )
    if "fallen" not in metrics:  # a benchmark's own protocol
        tasks = ", ".join(f"{share:.0%}" for share in metrics["success_by_task"])
        share, count = metrics["success"], metrics["episodes"]
        return f"Of {count} episodes, {share:.1%} succeeded. By task: {tasks}."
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
