"""The settings of PPO, for the explorer and the policy."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mirage_tl.config.data import Worlds
from mirage_tl.config.models import TrainingConfig
from mirage_tl.settings import (
    Count,
    Fraction,
    Positive,
    Section,
    Weight,
    Whole,
)


class LearnerConfig(TrainingConfig):
    steps: Whole = 8_000_000
    """Environment steps, over all devices. With none, the networks stay as they start."""
    batch_size: Count = 2048
    learning_rate: Positive = 6e-4
    muon_learning_rate: Positive | None = 7e-3
    """Muon's, at the start. It trains the hidden layers' weights. With null, Adam trains all."""
    num_envs: Worlds = 1024
    """Worlds, per device."""
    rollout_steps: Count = 16
    """Steps of each world between updates."""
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
    """It falls linearly to this."""
    symmetry: bool = True
    """The body's frame turns by quarters, so that one gait serves four directions."""
    learned_noise: bool = False
    """Learn the deviation, from `noise` on, in place of the schedule."""
    progress_reward: Weight = 1.0
    """The training reward for each metre gained towards the subgoal."""
    goal_bonus: Weight = 1.0
    """The training reward for a goal."""
    end_at_fall: bool = True
    """A fall ends a training episode."""
    fall_penalty: Weight = 2.0
    """The cost of a fall at the start. A large one teaches a beginner to stand still."""
    final_fall_penalty: Weight = 14.0
    """It rises linearly to this."""
    effort_penalty: Weight = 0.025
    """The cost of an action's squared norm. It leads to a faster gait that falls less."""
    exact_share: Fraction = 0.06
    """The last share of the steps, which runs on the exact physics. The rest runs on Euler."""
    warm_start: bool = True
    """Start from the explorer's networks, if the run has an explorer with the same inputs."""

    @model_validator(mode="after")
    def _fills_a_batch(self) -> Self:
        if self.batch_size > self.num_envs * self.rollout_steps:
            raise ValueError(
                f"batch_size ({self.batch_size}) is more than a rollout holds "
                f"(num_envs x rollout_steps = {self.num_envs * self.rollout_steps})"
            )
        return self


class IQLConfig(Section):
    steps: Count = 10_000
    """Optimiser steps."""
    batch_size: Count = 512
    """Transitions in each."""
    learning_rate: Positive = 2e-3
    """Adam's, at the start."""
    horizon: Count = 12
    """A subgoal lies towards where the robot was up to this many steps later."""
    gamma: Fraction = 0.9
    """The discount."""
    expectile: Annotated[Fraction, Field(gt=0, lt=1)] = 0.7
    """Of Q that V learns."""
    temperature: Weight = 1.0
    """An action's weight is exp(this x its advantage). With 0, the data is simply copied."""


class PolicyConfig(LearnerConfig):
    offline: bool = False
    """Learn from the data alone, by implicit Q-learning with the `iql` settings, not by PPO."""
    iql: IQLConfig = IQLConfig()
    state: Literal["raw", "latent"] = "raw"
    """How the actor sees its state: RS or LS in Table 1."""
    subgoal: Literal["raw", "latent", "none"] = "raw"
    """How it sees its subgoal: RSG or LSG."""
    goal: Literal["raw", "latent", "none"] = "none"
    """How it sees its goal: RG or LG."""
    frame: Literal["body", "compass", "world"] = "body"
    """A raw state's frame: on the body and turning with it, on it with fixed axes, or fixed."""
    position: bool = False
    """A raw state includes its position."""
    contact_forces: bool = False
    """A raw state includes the contact forces, as the stock 105 values do."""
    readout: bool = False
    """The actor decodes its latents with the frozen decoder, and acts on the raw values."""
    gated: bool = False
    """Hidden layers are products of two linear maps, one through SiLU: they can rotate vectors."""
    imitation: Weight = 0.0
    """The weight, at the start, of the distance from the explorer's action for the subgoal."""
    imitation_share: Annotated[Fraction, Field(gt=0)] = 1.0
    """That weight falls linearly to 0 over this share of the steps."""
    imitation_boost: Weight = 6.0
    """Muon's rate is 1 + this times higher while imitating, and falls back with the weight."""
    asymmetric_critic: bool = False
    """The critic sees the raw state, subgoal and goal, whatever the actor sees."""
    novelty_bonus: Weight = 0.0
    """The weight of random network distillation's reward."""
    curriculum_share: Fraction = 0.0
    """Training goals start near, and spread to the whole maze over this share of the steps."""
    end_to_end: bool = False
    """PPO trains the encoder too, and the graph and world models follow it."""
    encoder_learning_rate: Positive = 1e-4
    """Adam's for the encoder and world models in end-to-end training, at the start."""
    refresh_every: Count = 10
    """Rollouts between rebuilds of the graph in end-to-end training."""

    @property
    def sees_latents(self) -> bool:
        return "latent" in (self.state, self.subgoal, self.goal)

    @property
    def sees_contact_forces(self) -> bool:
        return self.contact_forces and self.state == "raw"

    def starts_from(self, explorer: LearnerConfig) -> bool:
        return self.warm_start and not self.offline and self.has_inputs_of(explorer)

    def has_inputs_of(self, explorer: LearnerConfig) -> bool:
        """Whether its network sees what the explorer's sees, so that they can share weights."""
        axes = self.state, self.subgoal, self.goal, self.frame
        extras = self.position or self.contact_forces
        same = self.readout or (axes == ("raw", "raw", "none", "body") and not extras)
        return same and self.symmetry == explorer.symmetry and not self.gated

    @model_validator(mode="after")
    def _inputs_make_sense(self) -> Self:
        if self.goal == self.subgoal == "none":
            raise ValueError("goal and subgoal are both none, so the actor could not know its task")
        if self.readout and {self.state, self.subgoal, self.goal} != {"latent"}:
            raise ValueError("readout decodes latents: state, subgoal and goal must all be latent")
        if self.end_to_end and "latent" not in (self.state, self.goal):
            raise ValueError(
                "end_to_end needs a latent state or goal, for PPO's gradients to reach the encoder"
            )
        if self.offline and not (self.has_inputs_of(self) and not self.readout):
            raise ValueError("offline learning needs the default actor's raw inputs and body frame")
        if self.end_to_end and self.readout:
            raise ValueError("end_to_end moves the latents, which a frozen readout cannot follow")
        return self


class ExplorerConfig(LearnerConfig):
    steps: Whole = 600_000
    batch_size: Count = 1024
    num_envs: Worlds = 512
    muon_learning_rate: Positive | None = 6e-3
    final_learning_rate_ratio: Fraction = 1.0
    noise: Positive = 0.28
    final_noise: Positive = 0.24
    goal_bonus: Weight = 0.0
    fall_penalty: Weight = 1.0
    final_fall_penalty: Weight = 1.0
    exact_share: Fraction = 0.0
    warm_start: bool = False
    start_from: str | None = None
    """A run folder or shipped agent whose policy it starts as, in place of learning to walk."""
    task: Literal["headings", "places"] = "headings"
    """It learns to follow random headings, or to reach places where other worlds' robots were."""
    heading_steps: Count = 50
    """The mean number of steps between changes of heading."""
