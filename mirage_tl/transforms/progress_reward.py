"""The training reward. Scores never use it."""

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import Transform

from mirage_tl.data.trajectories import goals_of
from mirage_tl.envs.robots import Robot
from mirage_tl.graph.metric import Euclidean, Metric


class ProgressReward(Transform):
    """Pays `per_metre` for each unit of the `metric` gained towards the step's subgoal.

    A step that was `teleported` gains nothing.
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
        metric: Metric | None = None,
    ) -> None:
        super().__init__()
        self.robot, self.metric = robot, metric or Euclidean()
        self.goal_bonus = goal_bonus
        self.fall_penalty = fall_penalty
        self.effort_penalty = effort_penalty
        self.per_metre = per_metre
        self.end_at_fall = end_at_fall
        self._latest: TensorDictBase | None = None

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        action, stepped = tensordict.get("action"), tensordict.get("_step", None)
        if "subgoal" not in tensordict and self._latest is not None:  # as under `rand_step`
            tensordict = self._latest
        self._latest = next_tensordict
        # The subgoal is the one that was held at the step's start.
        ndim, observation = next_tensordict.ndim, next_tensordict.get("observation")
        latent = tensordict.get("subgoal_latent", tensordict.get("goal_latent", None))
        subgoal = self.metric.point(tensordict.get("subgoal").flatten(ndim), latent)
        before, after = (
            self.metric.distance(
                self.metric.point(goals_of(state).flatten(ndim), state.get("latent", None)), subgoal
            )[..., None]
            for state in (tensordict, next_tensordict)
        )
        fallen = self.robot.has_fallen(observation)
        if not self.end_at_fall:  # it stays down, and that is one fall
            fallen = fallen & ~self.robot.has_fallen(tensordict.get("observation"))
        progress = before - after
        if (teleported := next_tensordict.get("teleported", None)) is not None:
            progress = progress.masked_fill(teleported, 0)
        reward = (
            self.per_metre * progress
            + self.goal_bonus * next_tensordict.get("reward")
            - self.fall_penalty * fallen
            - self.effort_penalty * action.square().sum(-1, keepdim=True)
        )
        if stepped is not None:
            reward = reward * stepped.view_as(reward)
        next_tensordict.set("task_reward", next_tensordict.get("reward").float())
        next_tensordict.set("reward", reward.float())
        next_tensordict.set("fallen", fallen)
        for key in ("terminated", "done") if self.end_at_fall else ():
            next_tensordict.set(key, next_tensordict.get(key) | fallen)
        return next_tensordict

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        self._latest = tensordict_reset
        never = torch.zeros_like(self.robot.has_fallen(tensordict_reset.get("observation")))
        return tensordict_reset.update({"task_reward": never.float(), "fallen": never})

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """They are no rewards, so that `env.reward_key` still names one key."""
        shape, device = (*observation_spec.shape, 1), observation_spec.device
        observation_spec["task_reward"] = Unbounded(shape, device)
        observation_spec["fallen"] = Categorical(2, shape, device, torch.bool)
        return observation_spec
