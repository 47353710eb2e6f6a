"""Every setting, with its default and its limits. The defaults are the `umaze` recipe."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from mirage_tl.envs.maze import Maze
from mirage_tl.errors import InputError, suggestion


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads yes, no, on and off as booleans, and those as 1 or 0
        raise ValueError(f"expected a number, not {value}")
    return value


_Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(gt=0), _Number]
Seed = Annotated[int, Field(ge=0, lt=2**32), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
Weight = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, le=1), _Number]
Widths = Annotated[list[Count], Field(min_length=1)]
Backend = Literal["mujoco", "warp"]

MAX_NODES = 4096  # the planner holds nodes x nodes tables
MAX_WORLDS = 2**17
MAX_EPISODES = 2**14  # they are played at once, and their routes are kept
MAX_STATES = 20_000_000  # they are held in memory, with their latents
Worlds = Annotated[Count, Field(le=MAX_WORLDS)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class EnvConfig(Section):
    maze: str | tuple[str, ...] = "umaze"
    """A maze's name, or its rows of `#` and `.`."""
    robot: Literal["ant"] = "ant"
    """The body that walks it."""
    episode_steps: Count = 1000
    """The time limit."""
    backend: Backend | None = None
    """The simulator. By default Warp on a GPU, and C MuJoCo on a CPU."""
    max_contacts: Count = 48
    """Warp's room for contacts, per world."""
    max_constraints: Count = 160
    """Warp's room for constraint rows, per world."""

    @field_validator("maze")
    @classmethod
    def _is_a_maze(cls, maze: str | tuple[str, ...]) -> str | tuple[str, ...]:
        Maze.of(maze)
        return maze


class TrainingConfig(Section):
    steps: Count = 1000
    """Optimiser steps."""
    batch_size: Count = 256
    """Samples in each optimiser step, per device."""
    learning_rate: Positive = 2e-3
    """Adam's, at the start."""
    final_learning_rate_ratio: Fraction = 0.03
    """The learning rate falls linearly to this share of its first value."""
    hidden: Widths = [128, 128]
    """Widths of the hidden layers."""


class EncoderConfig(TrainingConfig):
    steps: Count = 2000
    latent_size: Count = 32
    """Dimensions of the latent."""
    head_hidden: Widths = [128]
    """Hidden layers of the two dynamics heads."""
    decoder_hidden: Widths = [128]
    """Hidden layers of the decoder."""
    mask_probability: Fraction = 0.3
    """The chance that a state in a contrastive pair shows its position only."""
    window: Count = 32
    """A positive pair lies at most this many steps apart."""
    temperature: Positive = 0.1
    """Of InfoNCE."""
    contrastive_weight: Weight = 1.0
    """Of InfoNCE (eq. 2)."""
    forward_weight: Weight = 0.5
    """Of the forward-dynamics loss (eq. 3)."""
    inverse_weight: Weight = 0.125
    """Of the inverse-dynamics loss, a sum over the action's values."""
    reconstruction_weight: Weight = 0.05
    """Of the reconstruction loss, a sum over the state's values."""
    alignment_weight: Weight = 0.1
    """Of the loss that ties a state's latent to its position's."""


class ForwardConfig(TrainingConfig):
    steps: Count = 1000
    batch_size: Count = 128
    members: Count = 5
    """Networks in the ensemble."""
    horizon: Count = 3
    """Steps unrolled in training (H in eq. 5)."""
    decay: Fraction = 0.5
    """The weight of each unrolled step against the one before (ρ)."""


class InverseConfig(TrainingConfig):
    horizon: Count = 10
    """The most steps that one prediction spans."""
    source: Literal["paths", "trajectories"] = "paths"
    """Learn from the graph's shortest paths, or from windows of the data."""


class PolicyConfig(TrainingConfig):
    steps: Count = 8_000_000
    """Environment steps, over all devices."""
    batch_size: Count = 2048
    learning_rate: Positive = 6e-4
    muon_learning_rate: Positive = 7e-3
    """Muon's, at the start. It trains the hidden layers' weights, and Adam trains the rest."""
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
    goal_bonus: Weight = 1.0
    """The training reward for a goal, beside 1 for each metre of progress."""
    fall_penalty: Weight = 2.0
    """The cost of a fall at the start. A large one teaches a beginner to stand still."""
    final_fall_penalty: Weight = 14.0
    """It rises linearly to this."""
    effort_penalty: Weight = 0.025
    """The cost of an action's squared norm. It leads to a faster gait that falls less."""
    exact_share: Fraction = 0.06
    """The last share of the steps, which runs on the exact physics. The rest runs on Euler."""
    warm_start: bool = True
    """Start from the explorer's networks, if the run has an explorer."""

    @model_validator(mode="after")
    def _fills_a_batch(self) -> Self:
        if self.batch_size > self.num_envs * self.rollout_steps:
            raise ValueError(
                f"batch_size ({self.batch_size}) is more than a rollout holds "
                f"(num_envs x rollout_steps = {self.num_envs * self.rollout_steps})"
            )
        return self


class ExplorerConfig(PolicyConfig):
    steps: Count = 600_000
    batch_size: Count = 1024
    num_envs: Worlds = 512
    muon_learning_rate: Positive = 6e-3
    final_learning_rate_ratio: Fraction = 1.0
    noise: Positive = 0.28
    final_noise: Positive = 0.24
    goal_bonus: Weight = 0.0
    fall_penalty: Weight = 1.0
    final_fall_penalty: Weight = 1.0
    exact_share: Fraction = 0.0
    warm_start: bool = False
    heading_steps: Count = 50
    """The mean number of steps between changes of heading."""


class CollectConfig(Section):
    num_envs: Worlds = 256
    """Worlds that explore at once."""
    steps: Count = 400
    """Steps of each world. An episode ends at a fall or at the time limit."""
    noise: Weight = 0.15
    """The standard deviation of the noise on the explorer's actions."""


class GraphConfig(Section):
    nodes: Annotated[Count, Field(ge=2, le=MAX_NODES)] = 400
    """K of k-means."""
    latents: Literal["masked", "full"] = "masked"
    """Cluster the latents of positions alone, or of whole states."""
    iterations: Count = 25
    """Of k-means."""
    span: Count = 8
    """An edge joins nodes visited within this many steps. Above 1, routes are straighter."""
    directed: bool = False
    """Keep an edge only in the direction in which it was walked."""
    weights: Literal["distance", "unit"] = "distance"
    """An edge costs the distance between its nodes' mean positions, or 1."""
    clearance: Positive = 1.25
    """A node's exposure is the share of the space within this many metres that no data reached."""
    exposure_cost: Weight = 6.0
    """Distances are multiplied by 1 + this x exposure, which keeps routes off the walls."""


class ImaginationConfig(Section):
    forward: bool = True
    """Add local edges by rolling sampled actions through the forward model."""
    inverse: bool = True
    """Join disconnected parts of the graph with the inverse model's waypoints."""
    samples: Count = 32
    """Action sequences rolled out from each node."""
    steps: Count = 6
    """The length of each."""
    min_votes: Count = 3
    """A forward edge is kept if it is imagined this many times."""
    cost: Positive = 3.0
    """An imagined edge costs this many times its length."""


class PlannerConfig(Section):
    mode: Literal["lookahead", "threshold"] = "lookahead"
    """Aim a fixed way along the route at every step, or hold each subgoal (Algorithm 1)."""
    lookahead: Positive = 1.75
    """Metres along the route to the subgoal."""
    threshold: Positive = 0.25
    """δ: the distance in latent space within which a subgoal is reached."""
    bridge: Literal["inverse", "forward", "none"] = "inverse"
    """The world model that imagines a route where the graph has none."""


class EvaluationConfig(Section):
    episodes: Annotated[Count, Field(le=MAX_EPISODES)] = 256
    """Episodes to score."""


class RunConfig(Section):
    seed: Seed = 0
    """Seeds every stage."""
    data: str | None = None
    """A trajectories file or run folder to learn from. By default the run explores."""
    env: EnvConfig = EnvConfig()
    explorer: ExplorerConfig = ExplorerConfig()
    collect: CollectConfig = CollectConfig()
    encoder: EncoderConfig = EncoderConfig()
    graph: GraphConfig = GraphConfig()
    forward: ForwardConfig = ForwardConfig()
    inverse: InverseConfig = InverseConfig()
    imagination: ImaginationConfig = ImaginationConfig()
    planner: PlannerConfig = PlannerConfig()
    policy: PolicyConfig = PolicyConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    trainer: dict[str, Any] = {}
    """Flags for Lightning's `Trainer`, in every stage."""

    @model_validator(mode="after")
    def _stages_fit_together(self) -> Self:
        if self.data is not None:
            return self
        if self.policy.warm_start and self.policy.hidden != self.explorer.hidden:
            raise ValueError(
                f"policy.hidden {self.policy.hidden} differs from explorer.hidden "
                f"{self.explorer.hidden}: make them equal, or set policy.warm_start=false"
            )
        if self.graph.nodes > (states := self.collect.num_envs * self.collect.steps):
            raise ValueError(
                f"graph.nodes ({self.graph.nodes}) is more than the {states} states collected"
            )
        if states > MAX_STATES:
            raise ValueError(f"collect.num_envs x collect.steps must be at most {MAX_STATES}")
        if self.collect.num_envs < 2:
            raise ValueError("collect.num_envs must be at least 2, to hold an episode out")
        steps = min(self.collect.steps, self.env.episode_steps)
        if self.forward.horizon > steps:
            raise ValueError(
                f"forward.horizon ({self.forward.horizon}) is longer than an episode of the data "
                f"({steps} steps)"
            )
        return self


SectionT = TypeVar("SectionT", bound=Section)


def validated(section: type[SectionT], values: Any) -> SectionT:
    """The section with these values, or an `InputError` that names each faulty key."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        faults = [_describe(section, fault) for fault in error.errors()]
        raise InputError("; ".join(faults)) from None


def _describe(section: Any, fault: Any) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        for name in fault["loc"][:-1]:
            section = section.model_fields[name].annotation
        return f"unknown setting {key}: {suggestion(fault['loc'][-1], section.model_fields)}"
    if fault["type"] == "value_error":
        return ": ".join(filter(None, [key, str(fault["ctx"]["error"])]))
    if fault["type"] == "model_type":
        return f"{key} is a group of settings, not a value such as {fault['input']!r}"
    return f"{key}={fault['input']!r}: {fault['msg'][0].lower()}{fault['msg'][1:]}"
