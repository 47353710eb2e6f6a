"""The training reward. Scores never use it."""

from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import Transform

from mirage_tl.envs.robots import Robot


class ProgressReward(Transform):
    """Pays the metres gained towards the subgoal that was held at the step's start.

    The environment's own reward, which is kept as `task_reward`, is added times `goal_bonus`.
    A fall costs `fall_penalty` and terminates the episode. Every step costs `effort_penalty` times
    the action's squared norm.
    """

    def __init__(
        self,
        robot: Robot,
        goal_bonus: float = 1.0,
        fall_penalty: float = 1.0,
        effort_penalty: float = 0.0,
    ) -> None:
        super().__init__()
        self.robot = robot
        self.goal_bonus = goal_bonus
        self.fall_penalty = fall_penalty
        self.effort_penalty = effort_penalty

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        subgoal, observation = tensordict.get("subgoal"), next_tensordict.get("observation")
        before, after = (
            (subgoal - state.get("achieved_goal")).norm(dim=-1, keepdim=True)
            for state in (tensordict, next_tensordict)
        )
        fallen = self.robot.has_fallen(observation)
        reward = (
            (before - after)
            + self.goal_bonus * next_tensordict.get("reward")
            - self.fall_penalty * fallen
            - self.effort_penalty * tensordict.get("action").square().sum(-1, keepdim=True)
        )
        next_tensordict.set("task_reward", next_tensordict.get("reward").float())
        next_tensordict.set("reward", reward.float())
        for key in ("terminated", "done"):
            next_tensordict.set(key, next_tensordict.get(key) | fallen)
        return next_tensordict

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        reward_spec["task_reward"] = reward_spec["reward"].clone()
        return reward_spec
