"""Which columns of an observation last, judged only by how each of them moves."""

from itertools import product

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

_STILL = 2e-3  # of a column's deviation: a smaller step is no move
_RESTLESS = 2 / 3  # a column that moves at more of its steps than this belongs to the robot
_MAX_LEVELS = 8
_LEVEL_GAP = 0.1  # of a column's deviation: values that are closer share a level
_FOLLOWING_ERROR = 0.15  # the median relative error of an object's steps, given the hand's
_TOGETHER = 0.5  # the share of one column's moves that another of the same object shares
_LASTING = 0.5  # the least deviation of an object's values at rest, against all of its values
_MIN_MOVES = 20
_ROUND = 0.01  # the most that the radius of an angle's two columns varies, against its mean
_MAX_SYMMETRY = 6
_GRIPPED = 0.6  # the least length of the mean of unit vectors at an angle that the hand holds
_ANGLE_ROWS = 256


def moves(observations: Tensor, stepped: Tensor) -> Tensor:
    """[rows - 1, columns]: whether each moves from each row, of the [rows - 1] that `stepped`."""
    threshold = _STILL * observations.std(0)
    return (observations.diff(dim=0).abs_() > threshold) & stepped[:, None]


def find_switches(observations: Tensor, moving: Tensor) -> dict[str, Tensor]:
    """The columns that rest on a few levels. Those that always agree are one switch."""
    found: dict[bytes, list[tuple[int, Tensor]]] = {}
    for column in (moving.sum(0) < (1 - _RESTLESS) * len(moving)).nonzero()[:, 0].tolist():
        values = observations[:, column]
        ordered, order = values.sort(stable=True)
        gaps = ordered.diff() > _LEVEL_GAP * values.std()
        if not 0 < gaps.sum() < _MAX_LEVELS:
            continue
        level = torch.zeros_like(order).scatter(0, order[1:], gaps.cumsum(0))
        each = [level == number for number in range(int(level.max()) + 1)]
        if max(values[rows].std(correction=0) for rows in each) > _LEVEL_GAP * values.std():
            continue
        # Levels are numbered as they first appear, so a column and its complement read the same.
        first_seen = torch.stack([rows.byte().argmax() for rows in each]).argsort()
        centres = torch.stack([values[each[number]].median() for number in first_seen])
        name = first_seen.argsort()[level].byte().numpy().tobytes()
        found.setdefault(name, []).append((column, centres))

    firsts = [(number, *each[0]) for number, each in enumerate(found.values())]
    others = [(number, *one) for number, each in enumerate(found.values()) for one in each[1:]]
    told = firsts + others
    values = torch.full((len(told), max((len(c) for *_, c in told), default=1)), torch.inf)
    for row, (*_, centres) in enumerate(told):
        values[row, : len(centres)] = centres
    columns = torch.tensor([column for _, column, _ in told], dtype=torch.long)
    return {
        "switch_columns": columns[: len(firsts)],
        "level_counts": values[: len(firsts)].isfinite().sum(1),
        "level_columns": columns,
        "level_switch": torch.tensor([number for number, *_ in told], dtype=torch.long),
        "level_values": values,
    }


def find_objects(observations: Tensor, moving: Tensor, switches: Tensor) -> dict[str, Tensor]:
    """The columns that are often at rest, and that otherwise follow one of the robot's.

    Those that move together are one object. Columns that follow nothing, such as a cube's
    orientation, are no part of its place.
    """
    share = moving.sum(0) / len(moving)
    restless = (share > _RESTLESS).nonzero()[:, 0]
    resting = (share <= _RESTLESS) & (moving.sum(0) >= _MIN_MOVES)
    resting[switches] = False
    leaders: dict[int, tuple[int, float]] = {}
    for column in resting.nonzero()[:, 0].tolist() if len(restless) else []:
        rows = _brisk_rows(observations[:, column], moving[:, column])
        steps = observations[rows + 1] - observations[rows]
        ratios = steps[:, restless] / steps[:, column, None]
        slope = ratios.median(0).values
        error = (ratios / slope - 1).abs().median(0).values.nan_to_num(torch.inf)
        if error.min() < _FOLLOWING_ERROR:
            leaders[column] = int(restless[error.argmin()]), float(slope[error.argmin()])

    groups = [
        group
        for group in _moving_together(moving, list(leaders))
        if any(_lasts(observations[:-1, column], moving[:, column]) for column in group)
    ]
    axes = sorted({leaders[column][0] for group in groups for column in group})
    hand = observations[:, axes]
    scale = 1 / (hand.diff(dim=0) * moving[:, axes]).square().mean(0).sqrt()
    columns = torch.zeros(len(groups), len(axes), dtype=torch.long)
    slope, offset = torch.zeros(2, *columns.shape)
    grips, angles = torch.zeros(len(groups), 7), _angles(observations) if groups else []
    angles = [pair for pair in angles if pair[0] not in switches]  # one-hot pairs are round too
    for number, group in enumerate(groups):
        for column in group:
            axis = axes.index(leaders[column][0])
            columns[number, axis], slope[number, axis] = column, leaders[column][1] * scale[axis]
        held = torch.cat([_brisk_rows(observations[:, c], moving[:, c]) for c in group])
        apart = hand[held] * scale - observations[held][:, columns[number]] * slope[number]
        offset[number] = apart.median(0).values
        grips[number] = _grip(observations[held], angles, share > _RESTLESS)
    return {
        "hand_columns": torch.tensor(axes, dtype=torch.long),
        "hand_scale": scale,
        "place_columns": columns,
        "place_slope": slope,
        "place_offset": offset,
        "grip_columns": grips[:, :4].long(),
        "grip_turns": grips[:, 4:6],
        "grip_phase": grips[:, 6],
    }


def _angles(observations: Tensor) -> list[list[int]]:
    """The pairs of columns that go round a circle, as an angle's cosine and sine do."""
    squares = observations[:: 1 + len(observations) // _ANGLE_ROWS].square()
    covariance = squares.T.cov()
    variance = covariance.diagonal()
    spread = (variance + variance[:, None] + 2 * covariance).abs().sqrt()  # of a² + b²
    size = _ROUND * (squares.mean(0) + squares.mean(0)[:, None])
    return ((spread < size) & (variance.sqrt() > size)).triu(1).nonzero().tolist()


def _grip(held: Tensor, angles: list[list[int]], is_robots: Tensor) -> Tensor:
    """How the hand is turned to an object in the [n, columns] rows where it holds it.

    It finds an angle θ at rest and one ψ of the robot's, such that a θ - b ψ stays near some φ.
    Here a = ±b, and for a cube b is 4. It gives their four columns, a, b and φ, or else zeros.
    """
    best, grip = _GRIPPED, torch.zeros(7)
    own, robots = ([a for a in angles if is_robots[a].all() == kind] for kind in (False, True))
    for first, second, order, sign in product(own, robots, range(1, _MAX_SYMMETRY + 1), (1, -1)):
        theta, psi = (torch.atan2(held[:, y], held[:, x]) for x, y in (first, second))
        mean = torch.exp(1j * order * (sign * theta - psi)).mean()
        if mean.abs() > best:
            best = float(mean.abs())
            grip = torch.tensor([*first, *second, sign * order, order, mean.angle()])
    return grip


def _brisk_rows(values: Tensor, moving: Tensor) -> Tensor:
    """The rows that begin the larger quarter of a column's moves."""
    rows = moving.nonzero()[:, 0]
    return rows[(values[rows + 1] - values[rows]).abs().topk(len(rows) // 4).indices]


def _moving_together(moving: Tensor, columns: list[int]) -> list[list[int]]:
    flags = moving[:, columns].float()
    both = flags.T @ flags
    # Each must share most of the other's moves: a drawer may carry a cube, which also moves alone.
    shared = both / torch.maximum(both.diagonal(), both.diagonal()[:, None])
    count, group = connected_components((shared > _TOGETHER).numpy())
    return [[c for c, g in zip(columns, group, strict=True) if g == n] for n in range(count)]


def _lasts(values: Tensor, moving: Tensor) -> bool:
    """Whether it rests at various values. A sprung button always returns to one."""
    return bool(values[~moving].std() > _LASTING * values.std())
