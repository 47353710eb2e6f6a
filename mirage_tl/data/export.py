"""Writing trajectories as a Minari dataset."""

from pathlib import Path
from tempfile import TemporaryDirectory

import minari
import numpy as np
from gymnasium.spaces import Box, Dict
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from tensordict import TensorDict

from mirage_tl.data.trajectories import STATE
from mirage_tl.envs.robots import Robot


def write_minari(trajectories: TensorDict, robot: Robot, folder: Path, dataset_id: str) -> None:
    """The folder gets its `data` only once that is whole. Exploring has no goals and no rewards."""
    states = trajectories.select(*STATE, strict=False)
    spaces = [(key, Box(-np.inf, np.inf, rows.shape[1:])) for key, rows in states.items()]
    episodes = trajectories.split(trajectories["episode"].bincount().tolist())
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".") as scratch:
        ones = np.ones(robot.action_size, np.float32)
        actions = Box(robot.specs.to_native(-ones), robot.specs.to_native(ones))
        storage = MinariStorage.new(Path(scratch).resolve() / "data", Dict(spaces), actions)
        names = {"dataset_id": dataset_id, "algorithm_name": "mirage-tl's explorer"}
        storage.update_metadata(names | {"minari_version": minari.__version__})
        storage.update_episodes(_buffer(episode, robot) for episode in episodes)
        Path(scratch, "data").rename(folder / "data")


def _buffer(episode: TensorDict, robot: Robot) -> EpisodeBuffer:
    last = np.arange(1, len(episode)) == len(episode) - 1
    fell = bool(robot.has_fallen(episode["observation"][-1]))
    return EpisodeBuffer(
        observations=episode.select(*STATE, strict=False).numpy(),
        actions=robot.specs.to_native(episode["action"][:-1].clamp(-1, 1).numpy()),
        rewards=[0.0] * len(last),
        terminations=(last & fell).tolist(),
        truncations=(last & (not fell)).tolist(),
    )
