"""The policy that follows subgoals, trained by PPO (section 3.7)."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, cast

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule
from torch import Tensor, nn
from torchrl.envs import Compose, Transform, TransformedEnv
from torchrl.modules import IndependentNormal, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from mirage_tl.config import ExplorerConfig, PolicyConfig
from mirage_tl.data.rollouts import take, transitions
from mirage_tl.envs.maze_env import MazeEnv
from mirage_tl.errors import InputError, SimulationError
from mirage_tl.evaluation.episodes import play
from mirage_tl.models.base import Sampler, StageModule
from mirage_tl.models.muon import Muon
from mirage_tl.models.networks import Normaliser, mlp
from mirage_tl.runs import Run
from mirage_tl.transforms import BodyFrame, Planner, ProgressReward, RandomHeading

_INPUT = "body_state"
_ROLLOUT_KEYS = (
    *(_INPUT, "action", "action_log_prob"),
    *(("next", key) for key in (_INPUT, "reward", "done", "terminated", "diverged", "task_reward")),
)
_VALUE_SCALE = 3.0  # returns are about this large, and the critic's output is about 1
_VALIDATION_EPISODES = 32


class _Network(nn.Module):
    """A perceptron on normalised inputs, which starts with orthogonal weights."""

    def __init__(
        self, normaliser: Normaliser, hidden: list[int], outputs: int, gain: float, scale: float = 1
    ) -> None:
        super().__init__()
        self.normaliser, self.scale = normaliser, scale
        self.layers = mlp(len(normaliser.mean), hidden, outputs)
        *inner, last = (layer for layer in self.layers if isinstance(layer, nn.Linear))
        for layer in (*inner, last):
            nn.init.orthogonal_(layer.weight, gain if layer is last else math.sqrt(2))
            nn.init.zeros_(layer.bias)
        self.hidden_weights = [layer.weight for layer in inner]

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * self.layers(self.normaliser(x))


class PPO(StageModule):
    """A batch is one rollout, and a training step is PPO's epochs over it."""

    stage = "policy"
    config_type = PolicyConfig
    config: PolicyConfig
    validation_batches = 1

    def __init__(self, config: PolicyConfig, sizes: dict[str, int]) -> None:
        super().__init__(config, sizes)
        self.automatic_optimization = False
        config = self.config
        self.normaliser = Normaliser(sizes[_INPUT], limit=6.0)
        self.mean = _Network(self.normaliser, config.hidden, sizes["action"], gain=0.01)
        self.value = _Network(self.normaliser, config.hidden, 1, gain=1.0, scale=_VALUE_SCALE)
        self.noise = config.noise

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the action."""
        mean = self.mean(inputs).float()
        return mean, torch.full_like(mean, self.noise)

    def deterministic_actor(self) -> TensorDictModule:
        return TensorDictModule(self.mean, [_INPUT], ["action"])

    def stochastic_actor(self) -> ProbabilisticActor:
        return ProbabilisticActor(
            TensorDictModule(self.forward, [_INPUT], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            distribution_class=IndependentNormal,
            return_log_prob=True,
            default_interaction_type=InteractionType.RANDOM,
        )

    @cached_property
    def _objective(self) -> tuple[GAE, ClipPPOLoss]:
        """TorchRL's views of the two networks. The tuple keeps them out of the state dict."""
        critic = TensorDictModule(self.value, [_INPUT], ["state_value"])
        advantage = GAE(
            gamma=self.config.gamma,
            lmbda=self.config.gae_lambda,
            value_network=critic,
            vectorized=False,
            deactivate_vmap=True,
            device=self.device,
        )
        loss = ClipPPOLoss(
            self.stochastic_actor(),
            critic,
            clip_epsilon=self.config.clip,
            entropy_bonus=False,
            loss_critic_type="l2",
            critic_coeff=_VALUE_SCALE**-2,
            log_explained_variance=False,
            functional=False,
            device=self.device,
        )
        return advantage, loss

    # Experience

    def subgoals(self, run: Run) -> Transform:
        return Planner.from_run(run)

    def make_transforms(self, run: Run) -> Compose:
        """All that stands between an environment and the actor."""
        return Compose(self.subgoals(run), BodyFrame(run.robot)).to(self.device)

    def make_env(self, run: Run, num_envs: int, stagger: bool = False) -> TransformedEnv:
        """A training environment. Its last transform is the reward, which ends it at a fall."""
        config = self.config
        reward = ProgressReward(
            run.robot, config.goal_bonus, config.fall_penalty, config.effort_penalty
        )
        env = MazeEnv(run.config.env, num_envs, self.device, stagger=stagger)
        return TransformedEnv(env, self.make_transforms(run)).append_transform(reward)

    def sampler(self, run: Run, validation: bool) -> Sampler:
        if validation:
            return partial(self._score, run)
        return partial(next, self._rollouts(run))

    def _rollouts(self, run: Run) -> Iterator[TensorDict]:
        config = self.config
        env = self.make_env(run, config.num_envs, stagger=True)
        stream = transitions(env, self.stochastic_actor())
        while True:
            exact = self.progress >= 1 - config.exact_share
            env.base_env.set_integrator("exact" if exact else "euler")
            penalty = self.scheduled(config.fall_penalty, config.final_fall_penalty)
            env.transform[-1].fall_penalty = penalty
            self.noise = self.scheduled(config.noise, config.final_noise)
            yield take(stream, config.rollout_steps, _ROLLOUT_KEYS)

    def _score(self, run: Run) -> TensorDict:
        env = MazeEnv(run.config.env, _VALIDATION_EPISODES, self.device)
        return play(TransformedEnv(env, self.make_transforms(run)), self.deterministic_actor())

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """For validation, whose batch is whole episodes on the exact physics."""
        goals = batch["goals"].float()
        return {
            "loss": -goals.mean(),
            "goals": goals.mean(),
            "any_goal": (goals > 0).float().mean(),
        }

    @property
    def _rollout_size(self) -> int:
        return self.config.num_envs * self.config.rollout_steps * self.trainer.world_size

    @property
    def training_batches(self) -> int:
        return math.ceil(self.config.steps / self._rollout_size)

    @property
    def env_steps(self) -> int:
        return self.batches_done * self._rollout_size

    # Learning

    def prepare(self, run: Run) -> None:
        if self.config.warm_start and run.has("explorer"):
            explorer = Explorer.from_run(run)
            if explorer.config.hidden != self.config.hidden:
                raise InputError(
                    f"the policy's hidden layers {self.config.hidden} differ from the explorer's "
                    f"{explorer.config.hidden}: make them equal, or set warm_start to false"
                )
            self.load_state_dict(explorer.state_dict())

    def configure_optimizers(self) -> Any:
        matrices = self.mean.hidden_weights + self.value.hidden_weights
        others = [p for p in self.parameters() if not any(p is matrix for matrix in matrices)]
        adam_rate, muon_rate = self.learning_rates
        return [
            torch.optim.Adam(others, adam_rate, eps=1e-5, fused=True),
            Muon(matrices, muon_rate),
        ]

    @property
    def learning_rates(self) -> tuple[float, ...]:
        return self.config.learning_rate, self.config.muon_learning_rate

    @torch.no_grad()
    def with_advantages(self, rollout: TensorDict) -> TensorDict:
        """The rollout's usable steps, flat, with their `advantage` and `value_target`.

        The critic stands in for what would have followed a time limit, but not a fall. A step that
        diverged is dropped, and the step before it is treated as a time limit.
        """
        rollout = rollout.copy()
        diverged, done = rollout["next", "diverged"], rollout["next", "done"].clone()
        done[:, :-1] |= diverged[:, 1:]
        self._objective[0](rollout.set(("next", "done"), done))
        keys = (_INPUT, "action", "action_log_prob", "advantage", "value_target", "state_value")
        return rollout.select(*keys)[~diverged[..., 0]]

    def training_step(self, batch: TensorDict) -> None:
        config, steps = self.config, self.with_advantages(batch)
        if len(steps) < batch.numel() / 2:
            raise SimulationError(f"most of the {self.stage}'s worlds diverged in one rollout")
        advantage = steps["advantage"]
        steps["advantage"] = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        # Counted from the whole rollout, so that every rank takes the same number of steps.
        minibatches = batch.numel() // config.batch_size
        for _ in range(config.epochs):
            for rows in torch.randperm(len(steps), device=self.device).tensor_split(minibatches):
                result = self._update(steps[rows])
        self.normaliser.update(steps[_INPUT])  # afterwards, so that the ratios start at 1
        self._log_rollout(batch["next"], steps, result)

    def _update(self, minibatch: TensorDict) -> TensorDict:
        result = self._objective[1](minibatch)
        self.zero_grad()
        self.manual_backward(result["loss_objective"] + result["loss_critic"])
        nn.utils.clip_grad_norm_(self.parameters(), self.config.max_grad_norm, foreach=True)
        adam, muon = cast(list[Any], self.optimizers())
        adam.step()
        muon.step()
        return result.detach()

    def _log_rollout(self, outcomes: TensorDict, steps: TensorDict, result: TensorDict) -> None:
        target = steps["value_target"]
        headline = {
            "goals_per_1000_steps": 1000 * outcomes["task_reward"].mean(),
            "falls_per_1000_steps": 1000 * outcomes["terminated"].float().mean(),
        }
        details = {
            "reward": outcomes["reward"].mean(),
            "divergences": outcomes["diverged"].sum().float(),
            "explained_variance": 1 - (target - steps["state_value"]).var() / target.var(),
            "env_steps": float(self.env_steps + self._rollout_size),
            **result.select("loss_objective", "loss_critic", "kl_approx", "clip_fraction"),
        }
        self.log_dict(headline, prog_bar=True, sync_dist=True)
        self.log_dict({f"train/{name}": value for name, value in details.items()}, sync_dist=True)


class Explorer(PPO):
    """The same learner, sent along random headings. It collects the data before any graph."""

    stage = "explorer"
    config_type = ExplorerConfig
    config: ExplorerConfig

    def __init__(self, config: ExplorerConfig, sizes: dict[str, int]) -> None:
        super().__init__(config, sizes)

    def subgoals(self, run: Run) -> Transform:
        return RandomHeading(run.robot.goal_size, self.config.heading_steps)
