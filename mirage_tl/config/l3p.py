"""The settings of L3P. The defaults suit the point mass."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mirage_tl.config.data import MAX_STATES, Worlds
from mirage_tl.config.models import TrainingConfig
from mirage_tl.settings import Count, Fraction, Positive, Weight, Whole, Widths

MAX_LANDMARKS = 256  # with the extras: soft Floyd holds the cube of this


class L3PConfig(TrainingConfig):
    steps: Count = 250_000
    """Environment steps, over all devices."""
    learning_rate: Positive = 1e-3
    """Adam's for the actor, D and V, at the start."""
    latent_learning_rate: Positive = 1e-3
    """Adam's for the auto-encoder and the mixture, at the start."""
    final_learning_rate_ratio: Fraction = 0.1
    num_envs: Worlds = 64
    """Worlds, per device. Each plays one episode between bouts of updates."""
    episode_steps: Count = 200
    """The time limit in training. `env.episode_steps` is that of scoring."""
    steps_per_update: Positive = 32.0
    """A device's environment steps for each update of the actor and D."""
    graph_every: Count = 3
    """Those updates for each one of V, the auto-encoder and the mixture."""
    buffer: Annotated[Count, Field(le=MAX_STATES)] = 1_000_000
    """The states that each device keeps."""
    keep_still: Annotated[Fraction, Field(gt=0)] = 1.0
    """The share that is kept of episodes whose achieved goal never moved, as when an arm misses."""
    frame: Literal["body", "world"] = "body"
    """The actor and D see the state and the goal from the body too, or only as they are given."""
    waves: Whole = 24
    """Fourier features of each position and goal. They let distances jump across a thin wall."""
    wavelength: Positive = 16.0
    """Their typical one, in metres."""

    gamma: Annotated[Fraction, Field(gt=0, lt=1)] = 0.98
    """The discount."""
    reach: Positive = 0.8
    """ρ: a step costs nothing if it ends within this many metres of its goal."""
    must_stay: bool = True
    """D counts the steps away from the goal after it is reached too. Otherwise it stops there."""
    value_bound: Positive = 80.0
    """C: no target of Q is below minus this."""
    action_penalty: Weight = 0.5
    """α: the weight of the actor's mean squared action."""
    target_rate: Annotated[Fraction, Field(gt=0)] = 0.03
    """The share of the way to the online weights that the target copies move at each update."""
    max_grad_norm: Positive | None = None
    """Each network's gradient is scaled down to this norm."""
    relabel: Fraction = 0.85
    """The share of goals that are replaced by a position from later in the episode."""
    horizon: Count = 80
    """That position is at most this many steps later."""

    random_steps: Whole = 10_000
    """The first steps, whose actions are uniform."""
    noise: Weight = 0.2
    """The standard deviation of the noise on exploratory actions."""
    random_share: Fraction = 0.2
    """Of exploratory actions, which are uniform instead."""
    warm_up: Fraction = 0.3
    """The share of the steps before the landmarks are placed and the planner starts."""
    planned_share: Fraction = 0.5
    """Of the later steps, which follow the planner with no noise."""

    latent_size: Count = 16
    """Of the auto-encoder's codes."""
    latent_hidden: Widths = [64, 64]
    """Widths of its encoder's hidden layers, and of its decoder's."""
    landmarks: Annotated[Count, Field(ge=2)] = 50
    """N: the mixture's components."""
    extras: Whole = 30
    """X: sparse stored positions that serve as landmarks too, in training only."""
    mixture_batch: Count = 256
    """M: the sparse stored positions that the mixture is fitted to."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.landmarks + self.extras > MAX_LANDMARKS:
            raise ValueError(f"landmarks + extras must be at most {MAX_LANDMARKS}")
        if self.buffer < (rows := 2 * self.num_envs * self.episode_steps):
            raise ValueError(f"buffer must hold 2 x num_envs x episode_steps = {rows} states")
        return self
