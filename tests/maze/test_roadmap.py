import math

import pytest
import torch

from mirage_tl.errors import InputError
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.maze.grid import Maze
from mirage_tl.maze.roadmap import roadmap


def plain_roadmap(maze, thickness=4.0):
    return roadmap(Maze.of(maze, thickness=thickness), lambda points: points, exposure_cost=0)


@pytest.mark.parametrize(
    ("thickness", "taut"),  # a string from (-4, 4) to (-4, -4), around the wall's end
    [(4.0, 2 * math.hypot(6, 2) + 4), (0.3, 2 * math.hypot(4.15, 3.85) + 0.3)],
)
def test_the_route_around_the_u_is_a_little_longer_than_a_taut_string(thickness, taut):
    graph = plain_roadmap("umaze", thickness)
    start, goal = nearest(torch.tensor([[-4.0, 4], [-4, -4]]), graph.key)
    cost, _ = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)
    assert cost.isfinite().all()
    assert taut < cost[goal, start] < 1.3 * taut


def test_no_edge_comes_near_a_wall_of_an_uneven_maze():
    maze = ("######", "#..#.#", "#.##.#", "#....#", "######")
    graph = plain_roadmap(maze)
    points = torch.lerp(*graph.pos[graph.edge_index], torch.linspace(0, 1, 9).view(-1, 1, 1))
    walls = torch.tensor(Maze(maze).centres(Maze(maze).walls)).float()
    assert ((points[..., None, :] - walls).abs().amax(-1) > 2.5).all()


def test_a_maze_that_needs_too_many_nodes_is_refused():
    with pytest.raises(InputError, match="limit is 4096"):
        plain_roadmap(("#" * 20, *["#" + "." * 18 + "#"] * 18, "#" * 20))
