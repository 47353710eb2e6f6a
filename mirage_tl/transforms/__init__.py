"""TorchRL transforms. Training, evaluation and `Agent.act` all run these."""

from mirage_tl.transforms.base import Observer
from mirage_tl.transforms.body_frame import BodyFrame, Compass, Privileged
from mirage_tl.transforms.exploration import RandomHeading, VisitedPlaces
from mirage_tl.transforms.landmarks import LandmarkPlanner
from mirage_tl.transforms.planner import Planner
from mirage_tl.transforms.progress_reward import ProgressReward
from mirage_tl.transforms.unplanned import Unplanned

__all__ = [
    "BodyFrame",
    "Compass",
    "LandmarkPlanner",
    "Observer",
    "Planner",
    "Privileged",
    "ProgressReward",
    "RandomHeading",
    "Unplanned",
    "VisitedPlaces",
]
