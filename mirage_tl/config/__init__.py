"""Every setting, with its default and its limits. The defaults are the `umaze` recipe."""

from mirage_tl.config.data import (
    MAX_STATES,
    MAX_WORLDS,
    BodyConfig,
    CollectConfig,
    DamageConfig,
    EnvConfig,
    ViewConfig,
)
from mirage_tl.config.l3p import L3PConfig
from mirage_tl.config.learners import ExplorerConfig, LearnerConfig, PolicyConfig
from mirage_tl.config.models import (
    EncoderConfig,
    ForwardConfig,
    InverseConfig,
    StridesConfig,
    TrainingConfig,
)
from mirage_tl.config.planning import (
    MAX_NODES,
    BridgingConfig,
    FeedbackConfig,
    GraphConfig,
    ImaginationConfig,
    PlannerConfig,
)
from mirage_tl.config.run import EvaluationConfig, RunConfig

__all__ = [
    "MAX_NODES",
    "MAX_STATES",
    "MAX_WORLDS",
    "BodyConfig",
    "BridgingConfig",
    "CollectConfig",
    "DamageConfig",
    "EncoderConfig",
    "EnvConfig",
    "EvaluationConfig",
    "ExplorerConfig",
    "FeedbackConfig",
    "ForwardConfig",
    "GraphConfig",
    "ImaginationConfig",
    "InverseConfig",
    "L3PConfig",
    "LearnerConfig",
    "PlannerConfig",
    "PolicyConfig",
    "RunConfig",
    "StridesConfig",
    "TrainingConfig",
    "ViewConfig",
]
