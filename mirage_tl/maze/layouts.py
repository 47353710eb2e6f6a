"""The benchmarks' mazes, and reading a maze from a file or a nested list."""

import ast
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from mirage_tl.errors import InputError

WALL, FLOOR = "#", "."
MAX_SIDE = 32  # cells
OGBENCH = "ogbench-"  # starts the names of OGBench's mazes

Cells = tuple[tuple[int, int], ...]  # rows and columns

_MAX_BYTES = 100_000
# Gymnasium-Robotics' marks in either case, D4RL's, and our own.
_CELLS = dict.fromkeys("1#", WALL) | dict.fromkeys("0rgcRGCO.", FLOOR)
_CONSTANTS = {"RESET": "r", "GOAL": "g", "COMBINED": "c"}


class Layout(NamedTuple):
    """A named maze. `Maze` explains the fields that follow `robot`."""

    rows: tuple[str, ...]
    robot: str = "ant"
    origin: float | None = None
    entrances: Cells = ()
    exits: Cells = ()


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
    "ogbench-teleport": """
        ############
        #.....#.#..#
        ##.#...#..##
        ##.###.....#
        #....#.#.#.#
        #.##.#.#.#.#
        #.##.#.#.#.#
        #....#...#.#
        ############""",
}
_ROWS = {name: tuple(drawing.split()) for name, drawing in _DRAWINGS.items()}
_SIZES = ("umaze", "medium", "large")
LAYOUTS = {
    **{name: Layout(_ROWS[name]) for name in _SIZES},
    **{OGBENCH + name: Layout(_ROWS[name], "ogbench-ant", -1) for name in _SIZES[1:]},
    "ogbench-giant": Layout(_ROWS["ogbench-giant"], "ogbench-ant", -1),
    "ogbench-teleport": Layout(
        _ROWS["ogbench-teleport"], "ogbench-ant", -1, ((4, 6), (5, 1)), ((1, 7), (6, 1), (6, 10))
    ),
    **{f"antmaze-{name}": Layout(_ROWS[name], "ogbench-ant", -1) for name in _SIZES},  # D4RL's
    **{  # D4RL's too, with its rows along x
        f"maze2d-{name}": Layout(tuple(map("".join, zip(*_ROWS[name], strict=True))), "point", -0.2)
        for name in _SIZES
    },
}


def read_layout(path: Path) -> tuple[str, ...]:
    """The rows of a `.npy` file, or of any text that `parse_layout` takes."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"a maze has at most {MAX_SIDE} rows and columns, and this file is huge")
    is_array = path.suffix.lower() == ".npy"
    try:
        grid = np.load(path, mmap_mode="r") if is_array else path.read_text(encoding="utf-8-sig")
    except ValueError, EOFError:
        raise InputError("a maze file must be text in UTF-8, or a .npy array of numbers") from None
    return rows_of(grid) if is_array else parse_layout(grid)


def parse_layout(text: str) -> tuple[str, ...]:
    """The rows of a grid of marks, D4RL's string, or a list in JSON, YAML or Python.

    Python is parsed and never run.
    """
    text = text.strip()
    if re.search(r"^\w+\s*(:.*)?=|^[\w.]*\(", text, flags=re.MULTILINE):
        return _from_python(text)
    if "," not in text and re.match(r"\[\s*\[", text):  # as NumPy prints an array
        text = "\n".join(" ".join(row.split()) for row in re.findall(r"\[([^][]*)\]", text))
    if not re.search(r"^\s*(\[|-|\w+:|\{)", text, flags=re.MULTILINE):
        lines = text.rstrip(",;\t\n ").splitlines()  # a spreadsheet may add empty rows
        lines = [row.strip() for line in lines for row in re.split(r"\\+", line.strip(' "\\'))]
        return rows_of(list(map(_cells_of, lines)))
    try:
        return rows_of(yaml.safe_load(text.expandtabs()))  # JSON may be indented with tabs
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is not valid JSON or YAML: {error}") from None


def _cells_of(line: str) -> str | list[str]:
    """A row of text, or its cells if they are separated. Spaces separate only numbers."""
    between = r"\s*[,;\t]\s*" if WALL in line else r"\s*[,;\s]\s*"
    cells = re.split(between, line.rstrip(",;"))
    return [cell.strip('"') for cell in cells] if len(cells) > 1 else line


def _from_python(text: str) -> tuple[str, ...]:
    try:
        statements = ast.parse(text).body
        values = {
            ast.unparse(each).split()[0].rstrip(":"): _literal(each.value)
            for each in statements
            if isinstance(each, ast.Assign | ast.AnnAssign | ast.Expr)
        }
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"it is not valid Python: {error}") from None
    mazes = {
        name: value
        for name, value in values.items()
        if isinstance(value, list) or (isinstance(value, str) and value.strip().startswith("##"))
    }
    if len(mazes) != 1:
        raise InputError(f"it must define one maze, and defines {', '.join(mazes) or 'none'}")
    (grid,) = mazes.values()
    return parse_layout(grid) if isinstance(grid, str) else rows_of(grid)


def _literal(node: ast.expr | None) -> Any:
    """The lists, marks and text that an expression spells out. None for any other."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return _CONSTANTS.get(name, name)
        case ast.List(items) | ast.Tuple(items):
            return list(map(_literal, items))
        case ast.Call(ast.Name("array") | ast.Attribute(attr="array" | "asarray"), [grid, *_]):
            return _literal(grid)
        case ast.BinOp(left, ast.Add(), right):
            parts = _literal(left), _literal(right)
            return "".join(parts) if all(isinstance(each, str) for each in parts) else None
    return None


def _mark(cell: Any) -> str:
    if isinstance(cell, list | tuple | dict):  # aliases can make its text gigabytes long
        return "a list"
    try:
        return f"{float(cell):g}"  # 1.0, "1.000e+00" and true are 1 too
    except TypeError, ValueError, OverflowError:
        return str(cell)


def rows_of(grid: Any) -> tuple[str, ...]:
    """The rows of a list or an array, whose items are rows of text or lists of marks."""
    grid = grid.tolist() if hasattr(grid, "tolist") else grid
    if not isinstance(grid, list | tuple):
        raise InputError("a maze is a list of rows, with nothing around it")
    rows = []
    for number, row in enumerate(grid, start=1):
        if not isinstance(row, str | list | tuple | np.ndarray):
            raise InputError(f"maze row {number} is neither a list nor a row of text in quotes")
        marks = list(map(_mark, row))
        if stray := set(marks) - _CELLS.keys():
            raise InputError(
                f"maze row {number} has {min(stray)!r}: # or 1 is a wall, and floor is . or 0, "
                "or any of O, R, G and C"
            )
        rows.append("".join(_CELLS[mark] for mark in marks))
    return tuple(rows)
