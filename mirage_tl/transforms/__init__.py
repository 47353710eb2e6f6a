"""TorchRL transforms. Training, evaluation and `Agent.act` all run these."""

from mirage_tl.transforms.body_frame import BodyFrame
from mirage_tl.transforms.planner import Planner
from mirage_tl.transforms.progress_reward import ProgressReward
from mirage_tl.transforms.random_heading import RandomHeading

__all__ = ["BodyFrame", "Planner", "ProgressReward", "RandomHeading"]
