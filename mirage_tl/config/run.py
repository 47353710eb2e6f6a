"""A whole run's settings, and the rules that join its sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from mirage_tl.config.data import (
    MAX_STATES,
    BodyConfig,
    CollectConfig,
    DamageConfig,
    EnvConfig,
    ViewConfig,
)
from mirage_tl.config.l3p import L3PConfig
from mirage_tl.config.learners import ExplorerConfig, PolicyConfig
from mirage_tl.config.models import EncoderConfig, ForwardConfig, InverseConfig, StridesConfig
from mirage_tl.config.planning import (
    MAX_NODES,
    BridgingConfig,
    FeedbackConfig,
    GraphConfig,
    ImaginationConfig,
    PlannerConfig,
)
from mirage_tl.settings import Count, Fraction, Section, Seed, validated

MAX_EPISODES = 2**14  # they are played at once, and their routes are kept


_NODES_PER_CELL, _WORLDS_PER_CELL, _STRIDE_STEPS_PER_CELL = 25, 20, 23
_SERIAL_WORLDS, _SERIAL_ROLLOUT = 16, 256  # a Gymnasium environment's worlds take turns
_LENGTHS = {
    "encoder": ("wavelength",),
    "graph": ("clearance",),
    "strides": ("length",),
    "bridging": ("max_length",),
    "planner": ("lookahead", "pace"),
    "l3p": ("wavelength", "reach"),
}


def _default(section: Section, key: str) -> Any:
    return type(section).model_fields[key].default


class EvaluationConfig(Section):
    episodes: Annotated[Count, Field(le=MAX_EPISODES)] = 256
    """Episodes to score."""
    apart: Fraction | None = None
    """If set, an episode has one goal. The way to its cell is at least this share of the longest
    between any two cells: 1 is from end to end."""


class RunConfig(Section):
    seed: Seed = 0
    """Seeds every stage."""
    method: Literal["mirage", "l3p"] = "mirage"
    """Who acts: MIRAGE's `policy`, or L3P's own actor."""
    data: str | None = None
    """A dataset or a run folder to learn from. By default the run explores."""
    env: EnvConfig = EnvConfig()
    view: ViewConfig = ViewConfig()
    explorer: ExplorerConfig = ExplorerConfig()
    collect: CollectConfig = CollectConfig()
    damage: DamageConfig = DamageConfig()
    encoder: EncoderConfig = EncoderConfig()
    graph: GraphConfig = GraphConfig()
    forward: ForwardConfig = ForwardConfig()
    inverse: InverseConfig = InverseConfig()
    strides: StridesConfig = StridesConfig()
    imagination: ImaginationConfig = ImaginationConfig()
    bridging: BridgingConfig = BridgingConfig()
    planner: PlannerConfig = PlannerConfig()
    policy: PolicyConfig = PolicyConfig()
    l3p: L3PConfig = L3PConfig()
    feedback: FeedbackConfig = FeedbackConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    trainer: dict[str, Any] = {}
    """Flags for Lightning's `Trainer`, in every stage."""

    def uses(self, world_model: str) -> bool:
        """Whether the forward or inverse model has anything to imagine."""
        asked = getattr(self.imagination, world_model) or self.planner.bridge == world_model
        return asked and self.planner.source in ("graph", world_model)

    @property
    def builds_bridges(self) -> bool:
        """Whether gaps are crossed by chains of new nodes, which needs the stride models."""
        return self.imagination.inverse and self.uses("inverse") and self.bridging.method != "paper"

    @property
    def trains_l3p(self) -> bool:
        return self.method == "l3p" or self.planner.source == "landmarks"

    @property
    def has_graph(self) -> bool:
        return self.planner.uses_graph or self.planner.source == "landmarks"

    def with_stage(self, stage: str, section: Section) -> "RunConfig":
        """This config with another section for a stage, provided that it fits the rest."""
        values = self.model_dump() | {stage: section.model_dump()}
        if isinstance(section, ExplorerConfig) and self.policy.starts_from(section):
            values["policy"]["hidden"] = section.hidden
        return validated(RunConfig, values)

    @property
    def floor_cells(self) -> int:
        """Budgets follow the maze's area. Its layout stays hidden from the learner."""
        return 0 if self.env.maze is None else int((~self.env.layout.walls).sum())

    def fit_to(self, env: EnvConfig, cells: float) -> None:
        """Derives the lengths from a cell's size, and the budgets from the area in cells."""
        for name, keys in _LENGTHS.items():
            section = getattr(self, name)
            section.derive(**{key: _default(section, key) * env.scale for key in keys})
        for learner in (self.explorer, self.policy):
            learner.derive(progress_reward=_default(learner, "progress_reward") / env.scale)
        nodes = max(_default(self.graph, "nodes"), round(_NODES_PER_CELL * cells))
        self.graph.derive(nodes=min(nodes, MAX_NODES))
        steps = max(_default(self.strides, "steps"), round(_STRIDE_STEPS_PER_CELL * cells))
        self.strides.derive(steps=steps)
        worlds = max(_default(self.collect, "num_envs"), round(_WORLDS_PER_CELL * cells))
        self.collect.derive(num_envs=_SERIAL_WORLDS if env.gymnasium_id else worlds)
        if isinstance(env.robot, BodyConfig) and env.robot.sizes and env.robot.sizes[1] != 2:
            self.imagination.derive(inverse=False)  # bridges are laid in a plane

    @model_validator(mode="after")
    def _l3p_fits(self) -> Self:
        if self.method == "l3p":
            self.planner.derive(source="landmarks")
            if self.planner.source == "landmarks":
                self.planner.derive(mode="commit")
            if self.planner.source not in ("landmarks", "none") or self.planner.mode == "threshold":
                raise ValueError(
                    "L3P's actor needs planner.source=landmarks or none, and has no threshold mode"
                )
        elif self.trains_l3p:
            # The explorer walks already. Uniform actions would trip it, and it never stops.
            self.l3p.derive(random_steps=0, random_share=0.0, noise=0.1, must_stay=False)
            if self.policy.sees_latents or self.policy.offline or self.l3p.frame != "body":
                raise ValueError(
                    "landmarks guide a PPO policy that has raw inputs, with l3p.frame=body"
                )
        if self.trains_l3p and self.data is not None:
            raise ValueError("L3P learns online, so it takes no `data`")
        if self.evaluation.apart and self.env.maze is None:
            raise ValueError("evaluation.apart above 0 needs a maze's cells")
        return self

    @model_validator(mode="after")
    def _follows_the_maze(self) -> Self:
        if self.policy.offline:
            self.feedback.derive(rounds=0)  # practice would take steps in the simulator
        if self.env.gymnasium_id:
            for learner in (self.explorer, self.policy):
                learner.derive(num_envs=_SERIAL_WORLDS, rollout_steps=_SERIAL_ROLLOUT)
            self.collect.derive(steps=_default(self.collect, "steps") * 16)
            for section in (self.feedback, self.l3p):
                section.derive(num_envs=_SERIAL_WORLDS)
        self.fit_to(self.env, self.floor_cells)
        return self

    @model_validator(mode="after")
    def _axes_fit_together(self) -> Self:
        policy, source = self.policy, self.planner.source
        if source == "none" and policy.subgoal != "none" and self.method != "l3p":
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
        if self.damage.kind == "bands":
            corridors = len(self.env.layout.corridors()[0])
            if self.damage.bands > corridors:
                raise ValueError(
                    f"damage.bands is {self.damage.bands}, but this maze has {corridors} cells of "
                    "straight corridor to cut"
                )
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
