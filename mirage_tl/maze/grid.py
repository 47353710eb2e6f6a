"""Maze layouts. Only the simulator, scoring and pictures may read one."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.sparse import csgraph, csr_array

from mirage_tl.envs.robots import CELL_SIZE
from mirage_tl.errors import InputError, suggestion
from mirage_tl.maze.layouts import FLOOR, LAYOUTS, MAX_SIDE, WALL, Cells


@dataclass(frozen=True)
class Maze:
    """A grid of walls and floor, centred on the origin with row 0 at the top.

    With an `origin`, as in OGBench and D4RL, row 0 is at the bottom, and the first cell's centre
    lies that many cells along each axis. A robot in one of the `entrances` is teleported to one of
    the `exits`, at random.
    """

    rows: tuple[str, ...]
    cell: float = CELL_SIZE
    thickness: float = CELL_SIZE  # of the walls
    origin: float | None = None
    entrances: Cells = ()
    exits: Cells = ()

    def __post_init__(self) -> None:
        if not any(self.rows) or max(len(self.rows), len(self.rows[0])) > MAX_SIDE:
            raise InputError(f"a maze has 1 to {MAX_SIDE} rows and columns")
        for number, row in enumerate(self.rows, start=1):
            if stray := set(row) - {WALL, FLOOR}:
                raise InputError(
                    f"maze row {number} has {min(stray)!r}: {WALL} is a wall, {FLOOR} is floor"
                )
            if len(row) != len(self.rows[0]):
                raise InputError(
                    f"maze row {number} has {len(row)} cells, but row 1 has {len(self.rows[0])}"
                )
        self._check_floor()

    def _check_floor(self) -> None:
        walls = self.walls
        if not (walls[[0, -1]].all() and walls[:, [0, -1]].all()):
            raise InputError("the maze is open to the outside: its border must be all walls")
        unvisited = {(row, column) for row, column in np.argwhere(~walls).tolist()}
        if len(unvisited) < 2:
            raise InputError("a maze needs at least two floor cells")
        frontier = {min(unvisited), *self.exits}
        while frontier:
            unvisited -= frontier
            moves = ((0, 1), (0, -1), (1, 0), (-1, 0))
            frontier = {(i + di, j + dj) for i, j in frontier for di, dj in moves} & unvisited
        if unvisited:
            row, column = min(unvisited)
            raise InputError(
                f"the maze's floor at row {row + 1}, column {column + 1} is sealed off"
            )

    @classmethod
    def of(
        cls, layout: str | tuple[str, ...], cell: float = CELL_SIZE, thickness: float | None = None
    ) -> Maze:
        """The maze with this name or these rows. By default its walls fill their cells."""
        if not isinstance(layout, str):
            return cls(tuple(layout), cell, thickness or cell)
        if layout not in LAYOUTS:
            raise InputError(f"{layout!r} is no maze and no file: {suggestion(layout, LAYOUTS)}")
        rows, _, *placement = LAYOUTS[layout]
        return cls(rows, cell, thickness or cell, *placement)  # type: ignore[arg-type]

    @property
    def jitter(self) -> float:
        """Starts and goals lie within this of a cell's centre, on each axis."""
        return self.cell / 4

    @property
    def walls(self) -> np.ndarray:
        """[rows, columns], true at a wall."""
        return np.array([[cell == WALL for cell in row] for row in self.rows])

    @property
    def floor(self) -> np.ndarray:
        """[rows, columns], true where starts and goals lie: a robot can stay there, and leave."""
        floor = ~self.walls & ~self.mask(self.entrances)
        return floor & ndimage.binary_dilation(floor, [[0, 1, 0], [1, 0, 1], [0, 1, 0]])

    def mask(self, cells: Cells) -> np.ndarray:
        """[rows, columns], true at these cells."""
        mask = np.zeros_like(self.walls)
        for cell in cells:
            mask[cell] = True
        return mask

    def centres(self, cells: np.ndarray) -> np.ndarray:
        """The xy centres, [n, 2], of the cells that a [rows, columns] mask selects."""
        row, column = cells.nonzero()
        height, width = cells.shape
        if self.origin is not None:
            return self.cell * (np.stack([column, row], axis=-1) + float(self.origin))
        return self.cell * np.stack([column + 0.5 - width / 2, height / 2 - row - 0.5], axis=-1)

    def passages(self) -> tuple[np.ndarray, np.ndarray]:
        """The floor cells' centres, [n, 2], and each step to a neighbouring one, [2, steps]."""
        cells = self.centres(self.floor)
        return cells, np.stack(
            np.isclose(np.abs(cells[:, None] - cells).sum(-1), self.cell).nonzero()
        )

    def far_pairs(self, share: float) -> np.ndarray:
        """[n, 2] pairs of different floor cells, at least this share of the longest way apart."""
        cells, passages = self.passages()
        joined = csr_array((np.ones(passages.shape[1]), tuple(passages)), (len(cells),) * 2)
        ways = csgraph.shortest_path(joined)
        return np.argwhere((ways >= share * ways.max()) & (ways > 0))

    def corridors(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres of the cells that lead straight on between two walls, and which axis each
        runs along: [n, 2] each."""
        cells, (source, target) = self.passages()
        exits = np.zeros_like(cells)
        np.add.at(exits, source, cells[source] != cells[target])
        straight = (np.sort(exits, axis=1) == (0, 2)).all(axis=1)
        return cells[straight], exits[straight] > 0

    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """The walls' xy centres and half sizes, [n, 2] each.

        A thin wall is a post in each wall cell, and a panel between each two that are neighbours.
        """
        walls, half = self.walls, self.thickness / 2
        parts = [(self.centres(walls), (half, half))]
        if self.thickness < self.cell:
            reach = self.cell / 2
            down = np.array([0, -reach if self.origin is None else reach])
            eastwards, southwards = np.zeros_like(walls), np.zeros_like(walls)
            eastwards[:, :-1] = walls[:, :-1] & walls[:, 1:]
            southwards[:-1] = walls[:-1] & walls[1:]
            parts += [
                (self.centres(eastwards) + np.array([reach, 0]), (reach - half, half)),
                (self.centres(southwards) + down, (half, reach - half)),
            ]
        centres = np.concatenate([centres for centres, _ in parts])
        return centres, np.concatenate([np.tile(size, (len(each), 1)) for each, size in parts])
