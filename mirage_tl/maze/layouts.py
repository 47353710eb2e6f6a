"""The benchmarks' mazes, and reading a maze from a file or a nested list."""

import re
from pathlib import Path
from typing import Any

import yaml

from mirage_tl.errors import InputError

WALL, FLOOR = "#", "."
MAX_SIDE = 32  # cells
OGBENCH = "ogbench-"  # starts the names of the mazes that are placed as OGBench places them

_MAX_BYTES = 100_000
_CELLS = {"1": WALL, "0": FLOOR, "r": FLOOR, "g": FLOOR, "c": FLOOR}  # Gymnasium-Robotics' marks

_DRAWINGS = {
    "umaze": """
        #####
        #...#
        ###.#
        #...#
        #####""",
    "medium": """
        ########
        #..##..#
        #..#...#
        ##...###
        #..#...#
        #.#..#.#
        #...#..#
        ########""",
    "large": """
        ############
        #....#.....#
        #.##.#.#.#.#
        #......#...#
        #.####.###.#
        #..#.#.....#
        ##.#.#.#.###
        #..#...#...#
        ############""",
    "ogbench-giant": """
        ################
        #.#......##....#
        #.#.##.#.#..##.#
        #...#..#...#...#
        #.###.######.#.#
        #...#...#....#.#
        ###.#.#..#.#.###
        #...#..#...#...#
        #.#.#.######.#.#
        #.###...#...##.#
        #.....#...#....#
        ################""",
}
LAYOUTS = {name: tuple(drawing.split()) for name, drawing in _DRAWINGS.items()}
LAYOUTS |= {OGBENCH + name: LAYOUTS[name] for name in ("medium", "large")}


def read_layout(path: Path) -> tuple[str, ...]:
    """The rows of a text grid, or of a nested list in JSON or YAML."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"a maze has at most {MAX_SIDE} rows and columns, and this file is huge")
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InputError("a maze file must be text in UTF-8") from None
    if not re.search(r"^\s*(\[|-|\w+:|\{)", text, flags=re.MULTILINE):
        return tuple(line.strip() for line in text.splitlines())
    try:
        return rows_of(yaml.safe_load(text.expandtabs()))  # JSON may be indented with tabs
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is not valid JSON or YAML: {error}") from None


def _mark(cell: Any) -> str:
    if isinstance(cell, list | tuple | dict):  # aliases can make its text gigabytes long
        return "a list"
    return {0: "0", 1: "1"}.get(cell, str(cell))  # 1.0 and true are 1 too


def rows_of(grid: Any) -> tuple[str, ...]:
    """The rows of a list whose items are rows of text, or lists of Gymnasium-Robotics' marks."""
    if not isinstance(grid, list | tuple):
        raise InputError("a maze is a list of rows, with nothing around it")
    rows = []
    for number, row in enumerate(grid, start=1):
        if not isinstance(row, str | list | tuple):
            raise InputError(f"maze row {number} is neither a list nor a row of text in quotes")
        if not isinstance(row, str):
            marks = list(map(_mark, row))
            if stray := set(marks) - _CELLS.keys():
                raise InputError(
                    f"maze row {number} has {min(stray)!r}: 1 is a wall. 0, r, g and c are floor"
                )
            row = "".join(_CELLS[mark] for mark in marks)
        rows.append(row)
    return tuple(rows)
