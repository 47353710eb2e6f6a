import json
from pathlib import Path

import numpy as np
import pytest

from mirage_tl.cli import main
from mirage_tl.errors import InputError
from mirage_tl.maze.task import MazeTask
from mirage_tl.runs.config import load_config
from mirage_tl.runs.run import Run

ROWS = ("#####", "#..##", "#...#", "#####")
GRID = [[1, 1, 1, 1, 1], [1, "r", 0, 1, 1], [1, "c", 0, "g", 1], [1, 1, 1, 1, 1]]
WALLS = np.array([[cell == "#" for cell in row] for row in ROWS], int)


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(ROWS),
        "\n" + " \n".join(ROWS) + "\n\n\t\n",
        json.dumps(GRID, indent="\t"),
        json.dumps(ROWS),
        json.dumps(GRID).replace("1", "1.0"),
        "# My maze\n" + "".join(f"- {row}\n" for row in GRID),
        "[\n [1, 1, 1, 1, 1],\n [1, R, 0, 1, 1],\n [1, C, 0, G, 1],\n [1, 1, 1, 1, 1],\n]",
        f"import os\nR = 'r'\nos.remove('my maze.txt')\nMINE = {GRID}  # mine".replace(
            "1, 'r'", "1, R"
        ),
        f"MINE: list = {GRID}".replace("'r'", "RESET"),
        f"maze = np.array({WALLS.tolist()}, dtype=int)",
        repr(WALLS),
        str(WALLS),
        str(WALLS.astype(float)),
        "#####\\#OG##\\#OOO#\\#####",
        r'"#####\\#OG##\\#OOO#\\#####"',
        'MINE = \\\n  "#####\\\\"+\\\n  "#OG##\\\\"+\\\n  "#OOO#\\\\"+\\\n  "#####"',
        *("\n".join(gap.join(map(str, row)) for row in GRID) for gap in ("", " ", ",", "; ", "\t")),
        "\n".join(map(",".join, ROWS)) + "\n,,,,\n",
        "\\\n".join(ROWS),
    ],
)
def test_a_maze_file_as_people_save_it(text, ending, encoding):
    Path("my maze.txt").write_text(text, encoding, newline=ending)
    assert MazeTask(maze="my maze.txt").maze == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"####\n#..#\n###\n", "row 3 has 3 cells"),
        (b"####\n#..#\n\n####\n", "row 3 has 0 cells"),
        (b"######\n#..#.#\n######\n", "sealed off"),
        (b"####\n#. #\n####\n", "row 2 has ' '"),
        (b"", "1 to 32 rows"),
        (b"#" * 33 + b"\n", "1 to 32 rows"),
        (b"#" * 10**6, "this file is huge"),
        (b"[[1, 1], [1, 2]]", "row 2 has '2'"),
        (b"[[1, 1], [1", "not valid JSON or YAML"),
        (b"A = [[1]]\nB = [[1]]", "defines A, B"),
        (b"A = make()", "defines none"),
        (b"A = [[1, 1]", "not valid Python"),
        (b"maze: [[1]]", "a list of rows"),
        (b"- ####\n- #..#\n", "row of text in quotes"),
        ("####".encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_maze_file_is_named_with_its_fault(content, message, capsys):
    Path("bad ${maze}.txt").write_bytes(content)
    assert main(["run", "--maze", "bad ${maze}.txt", "--print-config"]) == 2
    error = capsys.readouterr().err
    assert "bad ${maze}.txt" in error
    assert message in error


def test_a_maze_as_an_array_in_memory_or_as_numpy_saves_it():
    np.save("maze.npy", WALLS.astype(bool))
    np.savetxt("maze.txt", WALLS)
    for maze in (WALLS, list(WALLS), "maze.npy", "maze.txt", "\\".join(ROWS), "\n".join(ROWS)):
        assert MazeTask(maze=maze).maze == ROWS
    np.save("maze.npy", np.array(GRID, object))
    with pytest.raises(InputError, match="array of numbers"):
        MazeTask(maze="maze.npy")


def test_budgets_follow_the_area_and_lengths_the_cell_unless_they_are_given():
    def parts(*overrides):
        return Run(Path("run"), load_config("umaze", overrides)).part

    part = parts("env.maze=large", "env.robot=point", "graph.clearance=2")
    assert (part("graph").nodes, part("collect").num_envs) == (46 * 25, 46 * 20)
    assert (part("planner").lookahead, part("task").wall_thickness) == (1.75 / 4, 1)
    assert part("graph").clearance == 2
    assert parts("env.maze=ogbench-giant", "graph.nodes=400")("graph").nodes == 400
    assert parts()("planner").lookahead == 1.75  # the defaults themselves are untouched


def test_an_unknown_robot_is_named():
    with pytest.raises(InputError, match="did you mean point"):
        load_config("umaze", ["env.robot=pont"])
