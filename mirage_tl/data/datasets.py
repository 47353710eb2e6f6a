"""Any dataset as the trajectory TensorDict, with its episodes' true ends, and evened out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import median_filter
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.data.formats import Recording, from_arrays, locate, read_recording
from mirage_tl.data.trajectories import STRETCH, keep_steps
from mirage_tl.errors import InputError

_AROUND = 7  # steps that a step is compared with
_TELEPORT, _FLAGGED = 5.0, 2.0  # times their median: a jump, and one that a flag vouches for
_PACES = 3.0  # a jump is also this much longer than a brisk step
_BRISK = 0.9  # the quantile of step lengths that stands for the robot's pace
_STEPS_PER_CELL = 18  # at that pace, for each of the built-in robots
_SQUARES = 8  # across a cell, for counting visits
_CROWDED = 2  # times the median square's visits
_TRAVEL = 2.5  # squares
_NEVER_CROWDED = 5 * STRETCH  # visits: in sparse data, any stretch may be the only link


def read_dataset(source: str | Path | Mapping[str, Any]) -> TensorDict:
    """The trajectories in arrays, or in a Minari, OGBench or D4RL dataset.

    A teleport ends an episode, whatever the flags say.
    """
    arrays = source if isinstance(source, Mapping) else None
    path, source = (None, "the data") if isinstance(source, Mapping) else (locate(source), source)
    try:
        recording = read_recording(path) if path else from_arrays(arrays or {})
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    ends = torch.from_numpy(episode_ends(recording))
    if ends.all():
        raise InputError(f"{source}: it has no transition, since every episode is one state long")
    rows = {
        "observation": torch.from_numpy(recording.observation).contiguous(),
        "episode": ends.cumsum(0) - ends.long(),
    }
    if recording.position is not None:
        rows["achieved_goal"] = torch.from_numpy(recording.position).contiguous()
    if recording.action is not None:
        rows["action"] = torch.from_numpy(recording.action).masked_fill(ends[:, None], 0)
    return TensorDict(rows, [len(ends)])


def episode_ends(recording: Recording) -> np.ndarray:
    """[rows]. Motion is continuous, so a teleport is a step far longer than those around it.

    D4RL also flags a success or a new goal in mid-stride, so its flags count only at a jump.
    """
    if recording.position is None:
        return np.append(recording.ends[:-1], True)
    step = np.linalg.norm(np.diff(recording.position, axis=0), axis=-1)
    if not len(step):
        return np.ones(1, dtype=bool)
    around, flagged = median_filter(step, _AROUND, mode="mirror"), recording.ends[:-1]
    pace = np.quantile(np.minimum(step, around), _BRISK)
    jump = (step > _TELEPORT * around) & (step > _PACES * pace)
    flagged = flagged if recording.ends_are_sure else flagged & (step > _FLAGGED * around)
    return np.append(jump | flagged, True)


def pace(trajectories: TensorDict) -> float:
    """The length of a brisk step."""
    within = trajectories["episode"].diff() == 0
    steps = trajectories["achieved_goal"].diff(dim=0).norm(dim=-1)[within]
    return float(np.quantile(steps[steps > 0], _BRISK)) if steps.any() else 0.0


def guess_cell_size(trajectories: TensorDict) -> float:
    """For a robot that nothing is known of."""
    return float(f"{_STEPS_PER_CELL * pace(trajectories):.2g}")


def visits(position: Tensor, side: float) -> tuple[Tensor, Tensor]:
    """Which of the visited squares of this side each row is in, and each square's count."""
    corner = ((position - position.amin(0)) / side).long()
    extent = corner.amax(0) + 1
    _, square, counts = (
        (corner * (extent.cumprod(0) // extent))
        .sum(-1)
        .unique(return_inverse=True, return_counts=True)
    )
    return square, counts


def evened(trajectories: TensorDict, cell_size: float) -> TensorDict:
    """Without most of the stretches that go nowhere in crowded places.

    A robot that idles at its goal or lies on its back would otherwise draw most nodes, and most of
    the encoder's attention, to one spot. Stretches that travel are kept, so no route is lost.
    """
    position, side = trajectories["achieved_goal"], cell_size / _SQUARES
    square, counts = visits(position, side)
    stretch = torch.arange(len(square)) // STRETCH
    crowd = stretch.bincount(counts[square].double()) / stretch.bincount()
    chance = max(_CROWDED * int(counts.median()), _NEVER_CROWDED) / crowd
    kept = torch.rand(len(chance), generator=torch.Generator().manual_seed(0)) < chance
    kept |= (
        torch.cat([position[::STRETCH], position[-1:]]).diff(dim=0).norm(dim=-1) > _TRAVEL * side
    )
    return trajectories if kept.all() else keep_steps(trajectories, kept[stretch])


def summarise_dataset(trajectories: TensorDict) -> dict[str, Any]:
    lengths, shape = trajectories["episode"].bincount() - 1, trajectories["observation"].shape[1:]
    summary = {
        "episodes": len(lengths),
        "transitions": int(lengths.sum()),
        "episode_steps": {"shortest": int(lengths.min()), "longest": int(lengths.max())},
        "observation_size": shape[0] if len(shape) == 1 else list(shape),
        "action_size": trajectories["action"].shape[1] if "action" in trajectories else None,
    }
    if (position := trajectories.get("achieved_goal", None)) is None:
        return summary
    side = guess_cell_size(trajectories) / _SQUARES or 1.0
    counts = visits(position, side)[1].sort(descending=True).values
    return summary | {
        "goal_size": position.shape[1],
        "coverage": {
            "low": [round(value, 2) for value in position.amin(0).tolist()],
            "high": [round(value, 2) for value in position.amax(0).tolist()],
            "square_side": side,
            "squares_visited": len(counts),
            "share_in_busiest_tenth": round(
                float(counts[: 1 + len(counts) // 10].sum()) / len(position), 3
            ),
        },
    }
