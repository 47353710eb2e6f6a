"""PPO's loop, which the explorer and every row of the paper's table share."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

import torch
from lightning import Callback
from pydantic import Field
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.envs import Compose, Transform, TransformedEnv
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from mirage_tl.data.modules import Rollouts
from mirage_tl.data.trajectories import diverged
from mirage_tl.envs.base import GoalEnv
from mirage_tl.envs.specs import SERIAL_ENVS, Specs
from mirage_tl.envs.task import Task
from mirage_tl.errors import InputError, SimulationError
from mirage_tl.graph.metric import Metric
from mirage_tl.models.base import trainable
from mirage_tl.models.muon import Muon
from mirage_tl.models.networks import Normaliser, PolicyNetwork, gaussian
from mirage_tl.models.policy import OnlinePolicy, Schedule, with_transforms
from mirage_tl.parts.base import Part
from mirage_tl.parts.values import (
    AUTO,
    Auto,
    BatchSize,
    Count,
    Fraction,
    NumEnvs,
    Positive,
    Weight,
    Whole,
)
from mirage_tl.transforms import ProgressReward

_OUTCOMES = ("reward", "done", "terminated", "diverged", "task_reward", "fallen")
_VALUE_SCALE = 3.0  # returns are about this large, and the critic's output is about 1
_INPUT_LIMIT = 6.0  # standard deviations


class Wiring(NamedTuple):
    """The keys that the actor, the network inside it and the critic read."""

    actor_keys: tuple[str, ...] = ("body_state",)
    network_keys: tuple[str, ...] = ("body_state",)
    critic_keys: tuple[str, ...] = ("body_state",)


class Extension(Part, nn.Module):
    """An addition to PPO's training. Each hook does nothing unless a subclass says so."""

    def keys(self, policy: Any) -> Sequence[str]:
        """What it needs of each state, before a step and after it."""
        return ()

    def adjust(self, policy: Any, env: TransformedEnv) -> None:
        """Follows a schedule, before each rollout. `policy.progress` runs from 0 to 1."""

    def reward(self, rollout: TensorDict) -> Tensor | float:
        """A bonus for each step of an [envs, steps] rollout."""
        return 0.0

    def annotate(self, policy: Any, steps: TensorDict) -> None:
        """Adds keys to the flattened steps, once for each rollout."""

    def recompute(self, steps: TensorDict) -> None:
        """Replaces the actor's inputs in a minibatch, so that gradients flow through them."""

    def losses(self, policy: Any, steps: TensorDict) -> dict[str, Tensor]:
        """Further terms for a minibatch, named `loss_*`."""
        return {}

    def optimisers(self) -> list[Optimizer]:
        """For any weights that the policy's own optimisers should not train."""
        return []

    def boost(self, policy: Any) -> float:
        """A factor on Muon's learning rate."""
        return 1.0


class Learner(OnlinePolicy):
    """A batch is one rollout, and a training step is PPO's epochs over it."""

    training_only = ("additions.",)
    validation_share = 0.0  # its rollouts show how it is doing, and the run scores it afterwards

    steps: Whole = 8_000_000
    """Environment steps, over all devices. With none, the networks stay as they start."""
    batch_size: BatchSize = 2048
    """Transitions in each minibatch."""
    learning_rate = 6e-4
    muon_learning_rate: Positive | None = 7e-3
    """Muon's learning rate at the start, for the hidden layers. With null, Adam trains all."""
    network: nn.Module | None = None
    """In place of the `hidden` layers: from the normalised inputs to features, of any width."""
    num_envs: Auto[NumEnvs] = AUTO
    """Environments on each device. `auto` is 1,024, or 16 if they take turns."""
    rollout_steps: Auto[Count] = AUTO
    """Steps of each environment between updates. `auto` is 16, or 256 if they take turns."""
    epochs: Count = 3
    """Passes over each rollout."""
    gamma: Fraction = 0.98
    """The discount."""
    gae_lambda: Fraction = 0.9
    """GAE's λ."""
    clip: Annotated[Positive, Field(lt=1)] = 0.2
    """PPO's ε."""
    max_grad_norm: Positive = 1.0
    """Gradients are scaled down to this norm."""
    noise: Positive = 0.24
    """The actions' standard deviation at the start."""
    final_noise: Positive = 0.12
    """The deviation falls linearly to this."""
    symmetry: bool = True
    """The body's frame turns by quarters, so that one gait serves four directions."""
    learned_noise: bool = False
    """Learn the deviation, from `noise` on, in place of the schedule."""
    progress_reward: Auto[Weight] = AUTO
    """The training reward for each unit of distance gained on the subgoal. `auto` is 1 a metre."""
    goal_bonus: Weight = 1.0
    """The training reward for a goal."""
    end_at_fall: bool = True
    """A fall ends a training episode."""
    fall_penalty: Weight = 2.0
    """The cost of a fall at the start. A large one teaches a beginner to stand still."""
    final_fall_penalty: Weight = 14.0
    """The cost of a fall rises linearly to this."""
    effort_penalty: Weight = 0.025
    """The cost of an action's squared norm. It leads to a faster gait that falls less."""
    exact_share: Fraction = 0.06
    """The last share of the steps, which runs on the exact physics. The rest runs on Euler."""

    def defaults(self, specs: Specs) -> dict[str, Any]:
        envs, steps = (SERIAL_ENVS, 256) if specs.serial else (1024, 16)
        return {"num_envs": envs, "rollout_steps": steps, "progress_reward": 1.0 / specs.scale}

    def check(self, *args: Any, **kwargs: Any) -> None:
        if self.batch_size > (size := self.num_envs * self.rollout_steps):
            raise InputError(
                f"{self.stage}.batch_size ({self.batch_size}) is more than a rollout holds "
                f"(num_envs x rollout_steps = {size})"
            )

    def build_networks(self, wiring: Wiring, widths: dict[str, int], gated: bool = False) -> None:
        """The actor's `mean` and the critic's `value`, given the width of each key and `action`."""

        def normaliser(keys: tuple[str, ...]) -> Normaliser:
            return Normaliser(sum(widths[key] for key in keys), _INPUT_LIMIT)

        self.wiring, self.deviation = wiring, self.noise
        self._symmetric = wiring.critic_keys == wiring.network_keys
        critic = deepcopy(self.network) if self._symmetric else None
        self.normaliser = normaliser(wiring.network_keys)
        self.mean = PolicyNetwork(
            self.normaliser, self.network or self.hidden, widths["action"], gain=0.01, gated=gated
        )
        self.value = PolicyNetwork(
            self.normaliser if self._symmetric else normaliser(wiring.critic_keys),
            critic or self.hidden,
            outputs=1,
            scale=_VALUE_SCALE,
            gated=gated and self._symmetric,
        )
        if self.learned_noise:
            self.log_noise = nn.Parameter(torch.full((widths["action"],), math.log(self.noise)))
        self.additions: Any = nn.ModuleDict()  # the extensions in use, by name

    def start_as(self, other: Any) -> None:
        """Copies the weights of a policy that has the same inputs and layers."""
        self.mean.load_state_dict(other.mean.state_dict())
        if isinstance(other, Learner) and self.wiring.critic_keys == other.wiring.critic_keys:
            self.value.load_state_dict(other.value.state_dict())

    # Acting

    def actor_network(self) -> nn.Module:
        """From the values of the actor's keys to the mean action."""
        return self.mean

    def network_inputs(self, steps: TensorDict) -> list[Tensor]:
        return [steps[key] for key in self.wiring.network_keys]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the action."""
        mean = self.actor_network()(*inputs).float()
        if self.learned_noise:
            return mean, self.log_noise.exp().expand_as(mean)
        return mean, torch.full_like(mean, self.deviation)

    def actor(self) -> TensorDictModule:
        return TensorDictModule(self.actor_network(), list(self.wiring.actor_keys), ["action"])

    def stochastic_actor(self) -> TensorDictModule:
        return gaussian(
            TensorDictModule(self.forward, list(self.wiring.actor_keys), ["loc", "scale"])
        )

    # Experience

    def training_env(
        self,
        task: Task,
        transforms: Compose,
        num_envs: int,
        metric: Metric | None = None,
        stagger: bool = False,
    ) -> TransformedEnv:
        """The task's environments under these transforms, and last the training reward."""
        forces = "contact_forces" in self.wiring.actor_keys
        env = task.env(num_envs, self.device, stagger=stagger, contact_forces=forces)
        weights = self.goal_bonus, self.fall_penalty, self.effort_penalty, self.progress_reward
        reward = ProgressReward(task.make_robot(), *weights, self.end_at_fall, metric)
        return with_transforms(env, transforms).append_transform(reward)

    def rollouts(
        self,
        task: Task,
        transforms: Callable[[], Compose],
        metric: Metric | None = None,
        privileged: Sequence[Transform] = (),
    ) -> Rollouts:
        """A data module that acts in the task. The `privileged` transforms serve training alone."""

        def make_env() -> TransformedEnv:
            chain = Compose(*(each.clone() for each in (*transforms(), *privileged)))
            return self.training_env(task, chain, self.num_envs, metric, stagger=True)

        def evaluate() -> TensorDict:
            forces = "contact_forces" in self.wiring.actor_keys
            return self.validation_episodes(task, transforms(), contact_forces=forces)

        state = {*self.wiring.actor_keys, *self.wiring.critic_keys}
        state.update(*(each.keys(self) for each in self.additions.values()))
        keys = [*state, "action", "action_log_prob", *(("next", k) for k in (*state, *_OUTCOMES))]
        sizes = self.num_envs, self.rollout_steps, self.steps
        return Rollouts(make_env, self.stochastic_actor(), evaluate, keys, *sizes)

    # Learning

    def configure_callbacks(self) -> list[Callback]:
        schedules: list[Any] = [
            self._anneal,
            *(partial(each.adjust, self) for each in self.additions.values()),
        ]
        return [*super().configure_callbacks(), *map(Schedule, schedules)]

    def _anneal(self, env: TransformedEnv) -> None:
        """Lowers the action noise, raises the cost of a fall, and ends on the exact physics."""
        if isinstance(env.base_env, GoalEnv):
            env.base_env.set_integrator(
                "exact" if self.progress >= 1 - self.exact_share else "euler"
            )
        env.transform[-1].fall_penalty = self.scheduled(self.fall_penalty, self.final_fall_penalty)
        self.deviation = self.scheduled(self.noise, self.final_noise)

    def configure_optimizers(self) -> Any:
        apart = [each for addition in self.additions.values() for each in addition.optimisers()]
        matrices = self.mean.hidden_weights + self.value.hidden_weights
        if self.muon_learning_rate and matrices:
            apart.insert(0, self.decaying(Muon(matrices, self.muon_learning_rate), self._boost))
        taken = {weight for each in apart for weight in each.param_groups[0]["params"]}
        others = [weight for weight in trainable(self) if weight not in taken]
        adam = torch.optim.Adam(others, self.learning_rate, eps=1e-5, fused=True)
        return [each if each in self.base_rates else self.decaying(each) for each in (adam, *apart)]

    def _boost(self) -> float:
        return math.prod(each.boost(self) for each in self.additions.values())

    @cached_property
    def _clipped(self) -> list[nn.Parameter]:
        """The weights whose gradients are clipped together: the policy's, not its extensions'."""
        added = set(self.additions.parameters())
        return [weight for weight in trainable(self) if weight not in added]

    @cached_property
    def _objective(self) -> tuple[GAE, ClipPPOLoss]:
        """TorchRL's views of the two networks. The tuple keeps them out of the state dict."""
        critic = TensorDictModule(self.value, list(self.wiring.critic_keys), ["state_value"])
        advantage = GAE(
            gamma=self.gamma,
            lmbda=self.gae_lambda,
            value_network=critic,
            vectorized=False,
            deactivate_vmap=True,
            device=self.device,
        )
        loss = ClipPPOLoss(
            # The minibatch brings its own `loc` and `scale`, which other losses need as well.
            gaussian(TensorDictModule(lambda *given: given, ["loc", "scale"], ["loc", "scale"])),
            critic,
            clip_epsilon=self.clip,
            entropy_bonus=False,
            loss_critic_type="l2",
            critic_coeff=_VALUE_SCALE**-2,
            log_explained_variance=False,
            functional=False,
            device=self.device,
        )
        return advantage, loss

    @torch.no_grad()
    def with_advantages(self, rollout: TensorDict) -> TensorDict:
        """The rollout's usable steps, flat, with their `advantage` and `value_target`.

        The critic stands in for what would have followed a time limit, but not a fall. A step that
        diverged is dropped, and the step before it is treated as a time limit.
        """
        rollout, additions = rollout.copy(), self.additions.values()
        failed, done = diverged(rollout["next"]), rollout["next", "done"].clone()
        done[:, :-1] |= failed[:, 1:]
        reward = rollout["next", "reward"] + sum(each.reward(rollout) for each in additions)
        rollout["next"].update({"done": done, "reward": reward})
        steps = self._objective[0](rollout).exclude("next")[~failed[..., 0]]
        for each in additions:
            each.annotate(self, steps)
        return steps

    def training_step(self, batch: TensorDict) -> None:
        steps = self.with_advantages(batch)
        if len(steps) < batch.numel() / 2:
            raise SimulationError(
                f"most of the {self.stage}'s environments diverged in one rollout"
            )
        advantage = steps["advantage"]
        steps["advantage"] = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        # Counted from the whole rollout, so that every rank takes the same number of steps.
        minibatches = max(1, batch.numel() // self.batch_size)
        for _ in range(self.epochs):
            for rows in torch.randperm(len(steps), device=self.device).tensor_split(minibatches):
                result = self._update(steps[rows])
        # Afterwards, so that the ratios start at 1.
        self.normaliser.update(torch.cat(self.network_inputs(steps), dim=-1))
        if not self._symmetric:
            self.value.normaliser.update(torch.cat([steps[k] for k in self.wiring.critic_keys], -1))
        self._log_rollout(batch["next"], steps, result)

    def minibatch_losses(self, steps: TensorDict) -> dict[str, Tensor]:
        """Terms named `loss_*`, whose sum is minimised, and figures to log."""
        for each in self.additions.values():
            each.recompute(steps)
        steps["loc"], steps["scale"] = self(*(steps[key] for key in self.wiring.actor_keys))
        result = self._objective[1](steps)
        losses = dict(result.select("loss_objective", "loss_critic", "kl_approx", "clip_fraction"))
        for each in self.additions.values():
            losses |= each.losses(self, steps)
        return losses

    def _update(self, minibatch: TensorDict) -> dict[str, Tensor]:
        result = self.minibatch_losses(minibatch)
        self.zero_grad()
        terms = [term for name, term in result.items() if name.startswith("loss_")]
        self.manual_backward(torch.stack(terms).sum())
        nn.utils.clip_grad_norm_(self._clipped, self.max_grad_norm, foreach=True)
        for optimiser in self.optimisers:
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
            "divergences": diverged(outcomes).sum().float(),
            "explained_variance": 1 - (target - steps["state_value"]).var() / target.var(),
            "env_steps": float(self.env_steps + self.rollout_size),
            **result,
        }
        self.log_dict(headline, prog_bar=True, sync_dist=True)
        self.log_dict({f"train/{name}": value for name, value in details.items()}, sync_dist=True)
