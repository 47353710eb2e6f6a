"""The training reward. Scores never use it."""

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite
from torchrl.envs import Transform

from mirage_tl.envs.robots import Robot


class ProgressReward(Transform):
    """Pays `per_metre` for each metre gained towards the subgoal that was held at the step's start.

    The environment's own reward, which is kept as `task_reward`, is added times `goal_bonus`.
    The step of a fall is marked `fallen`, costs `fall_penalty` and, with `end_at_fall`, terminates
    the episode. Every step costs `effort_penalty` times the action's squared norm.
    """

    def __init__(
        self,
        robot: Robot,
        goal_bonus: float = 1.0,
        fall_penalty: float = 1.0,
        effort_penalty: float = 0.0,
        per_metre: float = 1.0,
        end_at_fall: bool = True,
    ) -> None:
        super().__init__()
        self.robot = robot
        self.goal_bonus = goal_bonus
        self.fall_penalty = fall_penalty
        self.effort_penalty = effort_penalty
        self.per_metre = per_metre
        self.end_at_fall = end_at_fall

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        subgoal, observation = tensordict.get("subgoal"), next_tensordict.get("observation")
        before, after = (
            (subgoal - state.get("achieved_goal")).norm(dim=-1, keepdim=True)
            for state in (tensordict, next_tensordict)
        )
        fallen = self.robot.has_fallen(observation)
        if not self.end_at_fall:  # it stays down, and that is one fall
            fallen = fallen & ~self.robot.has_fallen(tensordict.get("observation"))
        reward = (
            self.per_metre * (before - after)
            + self.goal_bonus * next_tensordict.get("reward")
            - self.fall_penalty * fallen
            - self.effort_penalty * tensordict.get("action").square().sum(-1, keepdim=True)
        )
        next_tensordict.set("task_reward", next_tensordict.get("reward").float())
        next_tensordict.set("reward", reward.float())
        next_tensordict.set("fallen", fallen)
        for key in ("terminated", "done") if self.end_at_fall else ():
            next_tensordict.set(key, next_tensordict.get(key) | fallen)
        return next_tensordict

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        reward_spec["task_reward"] = reward_spec["reward"].clone()
        task = reward_spec["reward"]
        reward_spec["fallen"] = Categorical(2, task.shape, task.device, torch.bool)
        return reward_spec
