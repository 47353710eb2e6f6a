"""Every setting, with its default and its limits. The defaults are the `umaze` recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mirage_tl.envs.maze import CELL_SIZE, Maze
from mirage_tl.settings import (
    Count,
    Fraction,
    Positive,
    Section,
    Seed,
    Weight,
    Whole,
    Widths,
    validated,
)

Backend = Literal["mujoco", "warp"]

MAX_NODES = 4096  # the planner holds nodes x nodes tables
MAX_WORLDS = 2**17
MAX_EPISODES = 2**14  # they are played at once, and their routes are kept
MAX_STATES = 20_000_000  # they are held in memory, with their latents
Worlds = Annotated[Count, Field(le=MAX_WORLDS)]


class EnvConfig(Section):
    maze: str | tuple[str, ...] = "umaze"
    """A maze's name, or its rows of `#` and `.`."""
    wall_thickness: Annotated[Positive, Field(ge=0.1, le=CELL_SIZE)] = CELL_SIZE
    """In metres. Thinner walls run through the centres of their cells."""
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


class ViewConfig(Section):
    size: Annotated[Whole, Field(le=1024)] = 0
    """Above 0, positions and goals reach the encoder only as this many nonlinear features."""
    noise: Weight = 0.3
    """The standard deviation of the noise on each feature. The features' own is 0.71."""
    nuisance: Weight = 1.0
    """How far four random variables, drawn anew at each look, shift the features' phases."""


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
    steps: Whole = 2000
    """Optimiser steps. With none, the encoder is an untrained control."""
    latent_size: Count = 32
    """Dimensions of the latent."""
    waves: Whole = 0
    """Random sine waves of the position, as further inputs. They let the latent jump at a wall."""
    wavelength: Positive = 6.0
    """Their typical wavelength, in the units of goal space."""
    head_hidden: Widths = [128]
    """Hidden layers of the two dynamics heads."""
    decoder_hidden: list[Count] = [128]
    """Hidden layers of the decoder. With none, the state is a linear function of the latent."""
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
    position_weight: Weight = 0.0
    """Of the loss that decodes the position from whole and masked latents alike."""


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


class PolicyConfig(LearnerConfig):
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
        return self.warm_start and self.has_inputs_of(explorer)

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
    latents: Literal["masked", "full", "none"] = "masked"
    """Cluster the latents of positions alone, or of whole states, or plain goal space."""
    iterations: Count = 25
    """Of k-means."""
    span: Count = 8
    """An edge joins nodes visited within this many steps. Above 1, routes are straighter."""
    min_count: Count = 1
    """An edge must be walked this often, so that one misread state makes none."""
    directed: bool = False
    """Keep an edge only in the direction in which it was walked."""
    weights: Literal["distance", "unit"] = "distance"
    """An edge costs the distance between its nodes' mean positions, or 1."""
    clearance: Positive = 1.25
    """A node's exposure is the share of the space within this many metres that no data reached."""
    exposure_cost: Weight = 6.0
    """Distances are multiplied by 1 + this x exposure, which keeps routes off the walls."""


class ImaginationConfig(Section):
    cut_into: Count = 1
    """First cut the graph into this many parts, as the paper does to give imagination work."""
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
    source: Literal["graph", "forward", "inverse", "motion", "none"] = "graph"
    """Subgoals come from the learned graph with both world models or with one of them, from
    motion planning on the true maze, or from nowhere."""
    mode: Literal["lookahead", "threshold"] = "lookahead"
    """Aim a fixed way along the route at every step, or hold each subgoal (Algorithm 1)."""
    lookahead: Positive = 1.75
    """Metres along the route to the subgoal."""
    threshold: Positive = 0.25
    """δ: the distance in latent space within which a subgoal is reached."""
    bridge: Literal["inverse", "forward", "none"] = "inverse"
    """The world model that imagines a route where the graph has none."""
    forward_actions: Literal["random", "policy"] = "random"
    """What an agent's planner rolls through the forward model to bridge a gap."""
    max_subgoals: Count | None = None
    """In threshold mode, aim at the goal after this many subgoals."""

    @property
    def uses_graph(self) -> bool:
        return self.source not in ("motion", "none")

    @model_validator(mode="after")
    def _bridges_with_its_own_model(self) -> Self:
        if self.source in ("forward", "inverse") and self.bridge != "none":
            self.bridge = self.source
        return self


class EvaluationConfig(Section):
    episodes: Annotated[Count, Field(le=MAX_EPISODES)] = 256
    """Episodes to score."""


class RunConfig(Section):
    seed: Seed = 0
    """Seeds every stage."""
    data: str | None = None
    """A trajectories file or run folder to learn from. By default the run explores."""
    env: EnvConfig = EnvConfig()
    view: ViewConfig = ViewConfig()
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

    def uses(self, world_model: str) -> bool:
        """Whether the forward or inverse model has anything to imagine."""
        asked = getattr(self.imagination, world_model) or self.planner.bridge == world_model
        return asked and self.planner.source in ("graph", world_model)

    def with_stage(self, stage: str, section: Section) -> "RunConfig":
        """This config with another section for a stage, provided that it fits the rest."""
        values = self.model_dump() | {stage: section.model_dump()}
        if isinstance(section, ExplorerConfig) and self.policy.starts_from(section):
            values["policy"]["hidden"] = section.hidden
        return validated(RunConfig, values)

    @model_validator(mode="after")
    def _axes_fit_together(self) -> Self:
        policy, source = self.policy, self.planner.source
        if source == "none" and policy.subgoal != "none":
            raise ValueError(
                f"policy.subgoal is {policy.subgoal}, but planner.source=none gives no subgoal"
            )
        if source != "none" and policy.subgoal == "none":
            raise ValueError(
                f"planner.source is {source}, but with policy.subgoal=none the actor would never "
                "see the plan: set planner.source=none"
            )
        if policy.readout and not self.encoder.position_weight:
            raise ValueError(
                "policy.readout decodes subgoals, which the decoder learns only with "
                "encoder.position_weight above 0"
            )
        blind = self.planner.uses_graph and policy.goal != "raw" and not policy.sees_latents
        if self.view.size and not blind:
            raise ValueError(
                "view.size hides the goal's position, so it needs a learned graph, and an actor "
                "with a raw state, a raw subgoal and no goal"
            )
        if self.imagination.cut_into > self.graph.nodes:
            raise ValueError("imagination.cut_into is more than graph.nodes")
        return self

    @model_validator(mode="after")
    def _stages_fit_together(self) -> Self:
        if self.data is not None:
            if self.policy.imitation:
                raise ValueError("policy.imitation needs an explorer, and a run on `data` has none")
            return self
        if self.policy.starts_from(self.explorer) and self.policy.hidden != self.explorer.hidden:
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
