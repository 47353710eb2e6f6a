"""Any dataset as the trajectory TensorDict: its positions, its episodes' ends, and thinning it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import median_filter
from tensordict import TensorDict
from torch import Tensor

from mirage_tl.data.downloads import locate
from mirage_tl.data.formats import Recording, from_arrays, read_recording
from mirage_tl.data.trajectories import STRETCH, keep_steps
from mirage_tl.errors import InputError

# Flat observations that start with x and y, by their width: that of their actions, the column at
# which their velocity starts, and how many leading values the robot's own observation leaves out.
_KNOWN_WIDTHS = {29: (8, 15, 2), 107: (8, 15, 2), 4: (2, 2, 0), 2: (2, None, 0)}
_FAR = 1000  # extents of the data from the origin, beyond which float32 would blur its steps
_AROUND = 7  # steps that a step is compared with
_TELEPORT, _FLAGGED = 5.0, 2.0  # times their median: a jump, and one that a flag vouches for
_PACES = 3.0  # a jump is also this much longer than a brisk step
_STILL = 1e-3  # of the longest step: a shorter one is no motion
_BRISK = 0.9  # the quantile of step lengths that stands for the robot's pace
_STEPS_PER_CELL = 18  # at that pace, for each of the built-in robots
_SQUARES = 8  # across a cell, for counting visits
_CROWDED = 2  # times the median square's visits
_TRAVEL = 2.5  # squares
_NEVER_CROWDED = 5 * STRETCH  # visits: in sparse data, any stretch may be the only link


def read_dataset(
    source: str | Path | Mapping[str, Any], position: Sequence[int] | None = None
) -> TensorDict:
    """The trajectories in arrays, or in a Minari, OGBench or D4RL dataset. See `load_dataset`."""
    found = source if isinstance(source, Mapping) else locate(source)
    try:
        recording = from_arrays(found) if isinstance(found, Mapping) else read_recording(found)
        observation, place = _split_state(recording, position)
        # Resets show in a known position, even if the learner is to be told of none.
        moving = _split_state(recording, None)[1] if place is None else place
        ends = torch.from_numpy(episode_ends(recording, moving))
        if ends.all():
            raise InputError("it has no transition, since every episode is one state long")
    except InputError as error:
        raise InputError(f"{'the data' if found is source else source}: {error}") from None
    rows = {"observation": observation} | ({} if place is None else {"achieved_goal": place})
    dtype = np.float64 if any(map(_is_far, rows.values())) else np.float32
    data = TensorDict(episode=ends.cumsum(0) - ends.long(), batch_size=[len(ends)])
    for key, table in rows.items():
        is_image = table.dtype == np.uint8 and table.ndim > 2
        data[key] = torch.from_numpy(np.require(table, np.uint8 if is_image else dtype, ["C", "W"]))
    if recording.action is not None:
        action = np.array(recording.action, np.float32, order="C")
        data["action"] = torch.from_numpy(action).masked_fill_(ends[:, None], 0)
    return data


def _split_state(
    recording: Recording, columns: Sequence[int] | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The observation, and the position that the columns, the file or a known robot give."""
    states, position = recording.observation, recording.position
    if position is not None:
        if columns is None:
            return states, position
        states = np.concatenate([states, position], axis=1) if states.ndim == 2 else states
    if (columns is None or list(columns) == [0, 1]) and _is_known_robot(states, recording):
        return states[:, _KNOWN_WIDTHS[states.shape[1]][2] :], states[:, :2]
    if columns is None or not len(columns):
        return states, None
    width = states.shape[1] if states.ndim == 2 else 0
    is_valid = all(
        isinstance(each, int | np.integer) and -width <= each < width for each in columns
    )
    if not is_valid or len({each % width for each in columns}) < len(columns):
        raise InputError(
            f"position must list different columns of observations of the shape {states.shape[1:]},"
            f" not {list(columns)}"
        )
    others = np.delete(states, columns, axis=1)
    return others if others.size else states, states[:, list(columns)]


def _is_known_robot(states: np.ndarray, recording: Recording) -> bool:
    """Whether flat observations are an ant's or a point mass's, and so start with x and y."""
    if states.ndim != 2 or states.shape[1] not in _KNOWN_WIDTHS:
        return False
    actions, velocity, skipped = _KNOWN_WIDTHS[states.shape[1]]
    if skipped and not _is_quaternion(states[:, 3:7]) and _is_quaternion(states[:, 1:5]):
        return False  # an ant without x and y, and with two other values
    if recording.action is not None:
        return recording.action.shape[1] == actions
    if velocity is None or len(states) < 2:
        return False
    # One width alone says too little, so the velocity must point the way that x and y move.
    moved = np.diff(states[:, :2].astype(float), axis=0)
    heading = states[1:, velocity : velocity + 2]
    return bool(((moved * heading).sum(1) > 0).sum() > 0.8 * moved.any(axis=1).sum())


def _is_quaternion(columns: np.ndarray) -> bool:
    return bool(np.allclose(np.linalg.norm(columns, axis=1), 1, atol=1e-2))


def _is_far(table: np.ndarray) -> bool:
    """Whether its values vary little for their size, as map coordinates do."""
    if table.dtype.itemsize < 8 or table.ndim > 2:
        return False
    low, high = table.min(axis=0), table.max(axis=0)
    return bool((np.abs(low)[high > low] > _FAR * (high - low).max()).any())


def episode_ends(recording: Recording, position: np.ndarray | None) -> np.ndarray:
    """[rows]: the recording's own flags where they are sure, or where it has no [rows, d] position.

    Otherwise an episode ends at each jump. D4RL leaves some resets unflagged, and flags a success
    or a new goal in mid-stride, so its flags count only at a step that is longer than usual.
    """
    if recording.ends_are_sure or position is None or len(position) < 2:
        return recording.ends
    step = np.linalg.norm(np.diff(position.astype(float), axis=0), axis=-1)
    is_long = step > _FLAGGED * median_filter(step, _AROUND, mode="mirror")
    return np.append(_are_jumps(step) | (recording.ends[:-1] & is_long), True)


def _are_jumps(step: np.ndarray) -> np.ndarray:
    """Which of these consecutive lengths are far longer than those around, and than most motion."""
    if not step.any():
        return step > 0
    around = median_filter(step, _AROUND, mode="mirror")
    # The second is for a thing that mostly lies still, whose every move stands out.
    brisk = np.quantile(np.minimum(step, around), _BRISK)
    usual = np.quantile(step[step > _STILL * step.max()], 0.5, method="lower")
    return (step > _TELEPORT * around) & (step > _PACES * max(brisk, usual))


def teleports(trajectories: TensorDict) -> Tensor:
    """[rows]: whether the step from a row jumps within its episode. It needs a position to tell."""
    within = trajectories["episode"].diff() == 0
    jumps = within.new_zeros(len(trajectories))
    if "achieved_goal" in trajectories:
        step = trajectories["achieved_goal"].diff(dim=0).norm(dim=-1)[within]
        jumps[:-1][within] = torch.from_numpy(_are_jumps(step.numpy(force=True))).to(jumps)
    return jumps


def unbroken(trajectories: TensorDict) -> Tensor:
    """[rows]: numbers like `episode`, for the pieces of episodes between their teleports."""
    jumps = teleports(trajectories).long()
    return trajectories["episode"] + jumps.cumsum(0) - jumps


def pace(trajectories: TensorDict) -> float:
    """The length of a brisk step."""
    within = unbroken(trajectories).diff() == 0
    steps = trajectories["achieved_goal"].diff(dim=0).norm(dim=-1)[within]
    if not steps.any():
        return 0.0
    return float(np.quantile(steps[steps > _STILL * steps.max()], _BRISK))


def guess_cell_size(trajectories: TensorDict) -> float:
    """About a corridor's width, in the data's own unit."""
    return _STEPS_PER_CELL * pace(trajectories)


def visits(position: Tensor, side: float) -> tuple[Tensor, Tensor]:
    """Which of the visited squares of this side each row is in, and each square's count."""
    square = position.new_zeros(len(position), dtype=torch.long)
    for index in ((position - position.amin(0)) / side).long().T:  # by axis, so none overflows
        joined = square * (index.max() + 1) + index
        _, square, counts = joined.unique(return_inverse=True, return_counts=True)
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
        return summary | {"goal_size": None}
    side = guess_cell_size(trajectories) / _SQUARES or 1.0
    counts = visits(position, side)[1].sort(descending=True).values
    digits = 1 - math.floor(math.log10(side))
    return summary | {
        "goal_size": position.shape[1],
        "teleports": int(teleports(trajectories).sum()),
        "coverage": {
            "low": [round(value, digits) for value in position.amin(0).tolist()],
            "high": [round(value, digits) for value in position.amax(0).tolist()],
            "square_side": round(side, digits + 1),
            "squares_visited": len(counts),
            "share_in_busiest_tenth": round(
                float(counts[: 1 + len(counts) // 10].sum()) / len(position), 3
            ),
        },
    }
