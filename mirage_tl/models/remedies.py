"""The remedies of section 6.1 for learning from latents, as extensions of PPO."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.envs import TransformedEnv

from mirage_tl.data.trajectories import STATE, states_of
from mirage_tl.envs.specs import Specs
from mirage_tl.models.learner import Extension
from mirage_tl.models.networks import Normaliser, mlp
from mirage_tl.parts.base import call
from mirage_tl.parts.values import Count, Fraction, Positive, Weight

REPLACES = "replaces."  # in a policy's tensors, starts its own version of an earlier stage

_HIDDEN, _FEATURES = [128], 32  # of random network distillation


class Imitation(Extension):
    """Adds KL(π ‖ teacher), where the teacher is an explorer that sees the true body state."""

    weight: Weight = 1.0
    """Of that loss, at the start."""
    share: Fraction = 1.0
    """The weight falls linearly to 0 over this share of the steps."""
    muon_boost: Weight = 6.0
    """Copying a teacher is supervised learning, which bears this much larger steps than PPO."""

    def build(self, teacher: Any) -> Self:
        self._teacher = (teacher,)  # the tuple keeps it out of the state dict
        return self

    def _left(self, policy: Any) -> float:
        return max(0.0, 1 - policy.progress / self.share)

    def keys(self, policy: Any) -> Sequence[str]:
        return "true_body_state", "true_symmetry", "symmetry"

    def annotate(self, policy: Any, steps: TensorDict) -> None:
        action = self._teacher[0].to(policy.device).mean(steps["true_body_state"]).clamp(-1, 1)
        steps["taught"] = policy.robot.from_body_frame(action, steps["true_symmetry"].long())

    def losses(self, policy: Any, steps: TensorDict) -> dict[str, Tensor]:
        if not self._left(policy):
            return {}
        command = steps["loc"]
        if "symmetry" in steps:
            command = policy.robot.from_body_frame(command, steps["symmetry"].long())
        # For two Gaussians with one deviation σ, KL = |μ₁ − μ₂|² / 2σ².
        gap = ((command - steps["taught"]) / steps["scale"].detach()).square().sum(-1) / 2
        return {"loss_imitation": self.weight * self._left(policy) * gap.mean()}

    def boost(self, policy: Any) -> float:
        return 1 + self.muon_boost * self._left(policy)


class Novelty(Extension):
    """Random network distillation: a reward for states that a predictor has not yet learned."""

    weight: Weight = 1.0
    """Of the reward, whose standard deviation in each rollout is otherwise 1."""

    def build(self, specs: Specs) -> Self:
        size = math.prod(specs.state)
        self.normaliser = Normaliser(size, limit=5.0)
        self.target = mlp(size, _HIDDEN, _FEATURES).requires_grad_(False)
        self.predictor = mlp(size, _HIDDEN, _FEATURES)
        return self

    def forward(self, state: Tensor) -> Tensor:
        """[..., 1]: the predictor's squared error at imitating the fixed random target."""
        state = self.normaliser(state)
        return (self.predictor(state) - self.target(state)).square().mean(-1, keepdim=True)

    def keys(self, policy: Any) -> Sequence[str]:
        return STATE

    def reward(self, rollout: TensorDict) -> Tensor:
        self.normaliser.update(states := states_of(rollout["next"]).flatten(rollout.ndim))
        error = self(states)
        return self.weight * error / (error.std() + 1e-12)

    def losses(self, policy: Any, steps: TensorDict) -> dict[str, Tensor]:
        return {"loss_novelty": self(states_of(steps).flatten(1)).mean()}


class Curriculum(Extension):
    """Each training goal is drawn from the nearest share of goals, and that share grows to 1."""

    share: Fraction = 1.0
    """Of the steps, over which it grows."""

    def adjust(self, policy: Any, env: TransformedEnv) -> None:
        env.base_env.difficulty = min(1.0, policy.progress / self.share)


class EndToEnd(Extension):
    """PPO's gradients train a copy of the encoder, and the world models and the graph follow it.

    Each minibatch also takes a step on those modules' own losses. Between refreshes the graph
    stands still, and the world models learn from the latents of that moment.
    """

    learning_rate: Positive = 1e-4
    """Adam's rate for those modules."""
    refresh_every: Count = 10
    """Rollouts between rebuilds of the graph."""

    def build(self, models: Any, trajectories: Any, remap: Any) -> Self:
        """
        Args:
            models: The trained `encoder` and any world models, by their stages' names.
            trajectories: What they were trained on.
            remap: From such models to the `graph`, `imagination` and `planner` that they give.
        """
        # A module cannot have a child that is named `forward`, hence the prefix.
        self.copies: Any = nn.ModuleDict({f"own_{k}": deepcopy(v) for k, v in models.items()})
        self.copies.requires_grad_(True).train()
        self._trajectories, self._remap = trajectories, remap
        return self

    def _refresh(self) -> dict[str, Any]:
        """Frozen copies of the modules as they stand, and what they give."""
        frozen = {
            name.removeprefix("own_"): deepcopy(model).requires_grad_(False)
            for name, model in self.copies.items()
        }
        return frozen | self._remap(frozen)

    def adjust(self, policy: Any, env: TransformedEnv) -> None:
        if hasattr(self, "_samplers") and policy.batches_done % self.refresh_every:
            return
        inputs = self._refresh() | {"trajectories": self._trajectories}
        env.transform[0] = policy.all_transforms(inputs["planner"], policy.robot)[0].clone()
        env.transform[0].encoder = self.copies["own_encoder"]  # it moves between refreshes too
        data = (call(model.datamodule, inputs) for model in self.copies.values())
        self._samplers = [each.sampler(False, policy.device) for each in data]

    def keys(self, policy: Any) -> Sequence[str]:
        return (*STATE, "desired_goal")

    def recompute(self, steps: TensorDict) -> None:
        latent, _, goal_latent = self.copies["own_encoder"].encode_task(steps).unbind(-2)
        steps.update({"latent": latent, "goal_latent": goal_latent})

    def losses(self, policy: Any, steps: TensorDict) -> dict[str, Tensor]:
        pairs = zip(self.copies.values(), self._samplers, strict=True)
        own = [model.losses(draw())["loss"] for model, draw in pairs]
        return {"loss_representation": torch.stack(own).sum()}

    def optimisers(self) -> list[Optimizer]:
        return [torch.optim.Adam(self.parameters(), self.learning_rate, fused=True)]

    def replacements(self) -> dict[str, Tensor]:
        """The final modules and graph, which take the originals' place in the agent."""
        final = self._refresh()
        stages = {
            name.removeprefix("own_"): m.artifact_tensors() for name, m in self.copies.items()
        }
        if final["imagination"] is not None:
            stages["imagination"] = final["imagination"].to_dict()
        return {
            f"{REPLACES}{s}.{k}": v for s, tensors in stages.items() for k, v in tensors.items()
        }
