"""PPO over a batched maze: the loop that the explorer and every policy share."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import Compose, TransformedEnv
from torchrl.modules import IndependentNormal, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from mirage_tl.config import LearnerConfig
from mirage_tl.data.rollouts import take, transitions
from mirage_tl.envs.maze_env import build_env
from mirage_tl.errors import SimulationError
from mirage_tl.evaluation.episodes import play
from mirage_tl.models.base import OnlineModule, Sampler
from mirage_tl.models.muon import Muon
from mirage_tl.models.networks import Normaliser, PolicyNetwork
from mirage_tl.runs import Run
from mirage_tl.transforms import ProgressReward

_OUTCOMES = ("reward", "done", "terminated", "diverged", "task_reward", "fallen")
_VALUE_SCALE = 3.0  # returns are about this large, and the critic's output is about 1
_INPUT_LIMIT = 6.0  # standard deviations
_VALIDATION_EPISODES = 32


class Wiring(NamedTuple):
    """The keys that the actor, the network inside it and the critic read."""

    actor_keys: tuple[str, ...] = ("body_state",)
    network_keys: tuple[str, ...] = ("body_state",)
    critic_keys: tuple[str, ...] = ("body_state",)
    gated: bool = False


class Learner(OnlineModule):
    """A batch is one rollout, and a training step is PPO's epochs over it."""

    config: LearnerConfig
    validation_share = 0.0  # its rollouts show how it is doing, and the run scores it afterwards

    def __init__(self, config: LearnerConfig, sizes: dict[str, int]) -> None:
        super().__init__(config, sizes)
        config, wiring = self.config, self.wiring

        def normaliser(keys: tuple[str, ...]) -> Normaliser:
            return Normaliser(sum(sizes[key] for key in keys), _INPUT_LIMIT)

        self.normaliser = normaliser(wiring.network_keys)
        self.mean = PolicyNetwork(
            self.normaliser, config.hidden, sizes["action"], gain=0.01, gated=wiring.gated
        )
        self._symmetric = wiring.critic_keys == wiring.network_keys
        self.value = PolicyNetwork(
            self.normaliser if self._symmetric else normaliser(wiring.critic_keys),
            config.hidden,
            outputs=1,
            scale=_VALUE_SCALE,
            gated=wiring.gated and self._symmetric,
        )
        self.noise = config.noise
        if config.learned_noise:
            self.log_noise = nn.Parameter(torch.full((sizes["action"],), math.log(config.noise)))

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring()

    def actor_network(self) -> nn.Module:
        """From the values of the actor's keys to the mean action."""
        return self.mean

    def network_inputs(self, steps: TensorDict) -> list[Tensor]:
        return [steps[key] for key in self.wiring.network_keys]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the action."""
        mean = self.actor_network()(*inputs).float()
        if self.config.learned_noise:
            return mean, self.log_noise.exp().expand_as(mean)
        return mean, torch.full_like(mean, self.noise)

    def deterministic_actor(self) -> TensorDictModule:
        return TensorDictModule(self.actor_network(), list(self.wiring.actor_keys), ["action"])

    def stochastic_actor(self) -> ProbabilisticActor:
        keys = list(self.wiring.actor_keys)
        return gaussian(TensorDictModule(self.forward, keys, ["loc", "scale"]))

    @cached_property
    def _objective(self) -> tuple[GAE, ClipPPOLoss]:
        """TorchRL's views of the two networks. The tuple keeps them out of the state dict."""
        critic = TensorDictModule(self.value, list(self.wiring.critic_keys), ["state_value"])
        advantage = GAE(
            gamma=self.config.gamma,
            lmbda=self.config.gae_lambda,
            value_network=critic,
            vectorized=False,
            deactivate_vmap=True,
            device=self.device,
        )
        loss = ClipPPOLoss(
            # The minibatch brings its own `loc` and `scale`, which other losses need as well.
            gaussian(TensorDictModule(lambda *given: given, ["loc", "scale"], ["loc", "scale"])),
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

    @abstractmethod
    def make_transforms(self, run: Run) -> Compose:
        """All that stands between an environment and the actor."""

    def _maze_env(self, run: Run, num_envs: int, stagger: bool = False) -> TransformedEnv:
        forces = "contact_forces" in self.wiring.actor_keys
        env = build_env(
            run.config.env, num_envs, self.device, stagger=stagger, contact_forces=forces
        )
        return TransformedEnv(env, self.make_transforms(run))

    def make_env(self, run: Run, num_envs: int, stagger: bool = False) -> TransformedEnv:
        """A training environment. Its last transform is the reward."""
        config = self.config
        reward = ProgressReward(
            run.robot,
            config.goal_bonus,
            config.fall_penalty,
            config.effort_penalty,
            config.progress_reward,
            config.end_at_fall,
        )
        return self._maze_env(run, num_envs, stagger).append_transform(reward)

    def sampler(self, run: Run, validation: bool) -> Sampler:
        if validation:
            return partial(self._score, run)
        return partial(next, self._rollouts(run))

    @property
    def step_keys(self) -> set[str]:
        """What learning needs of each state, before a step and after it."""
        return {*self.wiring.actor_keys, *self.wiring.critic_keys}

    def adjust(self, env: TransformedEnv, run: Run) -> None:
        """Follows the schedules, before each rollout."""
        config = self.config
        exact = self.progress >= 1 - config.exact_share
        env.base_env.set_integrator("exact" if exact else "euler")
        penalty = self.scheduled(config.fall_penalty, config.final_fall_penalty)
        env.transform[-1].fall_penalty = penalty
        self.noise = self.scheduled(config.noise, config.final_noise)

    def _rollouts(self, run: Run) -> Iterator[TensorDict]:
        env = self.make_env(run, self.config.num_envs, stagger=True)
        stream = transitions(env, self.stochastic_actor())
        after = [("next", key) for key in (*self.step_keys, *_OUTCOMES)]
        keys = [*self.step_keys, "action", "action_log_prob", *after]
        while True:
            self.adjust(env, run)
            yield take(stream, self.config.rollout_steps, keys)

    def _score(self, run: Run) -> TensorDict:
        return play(self._maze_env(run, _VALIDATION_EPISODES), self.deterministic_actor())

    def losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """For validation, whose batch is whole episodes on the exact physics."""
        goals = batch["goals"].float()
        return {
            "loss": -goals.mean(),
            "goals": goals.mean(),
            "any_goal": (goals > 0).float().mean(),
        }

    @property
    def steps_per_device(self) -> int:
        return self.config.num_envs * self.config.rollout_steps

    # Learning

    def policy_parameters(self) -> list[nn.Parameter]:
        """Those that `learning_rate` or Muon trains, and whose gradients are clipped together."""
        return [each for each in self.parameters() if each.requires_grad]

    def configure_optimizers(self) -> Any:
        config = self.config
        matrices = self.mean.hidden_weights + self.value.hidden_weights
        muon = [Muon(matrices, config.muon_learning_rate)] if config.muon_learning_rate else []
        others = [p for p in self.policy_parameters() if not (muon and p in set(matrices))]
        return [torch.optim.Adam(others, config.learning_rate, eps=1e-5, fused=True), *muon]

    @property
    def learning_rates(self) -> tuple[float, ...]:
        return tuple(filter(None, (self.config.learning_rate, self.config.muon_learning_rate)))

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
        return rollout.exclude("next")[~diverged[..., 0]]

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
        # Afterwards, so that the ratios start at 1.
        self.normaliser.update(torch.cat(self.network_inputs(steps), dim=-1))
        if not self._symmetric:
            self.value.normaliser.update(torch.cat([steps[k] for k in self.wiring.critic_keys], -1))
        self._log_rollout(batch["next"], steps, result)

    def minibatch_losses(self, steps: TensorDict) -> dict[str, Tensor]:
        """Terms named `loss_*`, whose sum is minimised, and figures to log."""
        steps["loc"], steps["scale"] = self(*(steps[key] for key in self.wiring.actor_keys))
        result = self._objective[1](steps)
        return dict(result.select("loss_objective", "loss_critic", "kl_approx", "clip_fraction"))

    def _update(self, minibatch: TensorDict) -> dict[str, Tensor]:
        result = self.minibatch_losses(minibatch)
        self.zero_grad()
        terms = [term for name, term in result.items() if name.startswith("loss_")]
        self.manual_backward(torch.stack(terms).sum())
        nn.utils.clip_grad_norm_(self.policy_parameters(), self.config.max_grad_norm, foreach=True)
        optimisers = self.optimizers()
        for optimiser in optimisers if isinstance(optimisers, list) else [optimisers]:
            optimiser.step()
        return {name: value.detach() for name, value in result.items()}

    def _log_rollout(
        self, outcomes: TensorDict, steps: TensorDict, result: dict[str, Tensor]
    ) -> None:
        target = steps["value_target"]
        headline = {
            "goals_per_1000_steps": 1000 * outcomes["task_reward"].mean(),
            "falls_per_1000_steps": 1000 * outcomes["fallen"].float().mean(),
        }
        details = {
            "reward": outcomes["reward"].mean(),
            "divergences": outcomes["diverged"].sum().float(),
            "explained_variance": 1 - (target - steps["state_value"]).var() / target.var(),
            "env_steps": float(self.env_steps + self.rollout_size),
            **result,
        }
        self.log_dict(headline, prog_bar=True, sync_dist=True)
        self.log_dict({f"train/{name}": value for name, value in details.items()}, sync_dist=True)


def gaussian(parameters: TensorDictModuleBase) -> ProbabilisticActor:
    return ProbabilisticActor(
        parameters,
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
        default_interaction_type=InteractionType.RANDOM,
    )
