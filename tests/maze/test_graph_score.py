import pytest
import torch
from torch_geometric.data import Data

from mirage_tl.graph.edits import keep_edges
from mirage_tl.graph.kmeans import nearest
from mirage_tl.maze.graph_score import crosses_wall, score_graph
from mirage_tl.maze.grid import Maze


def test_segments_along_the_axes_and_past_a_corner():
    segments = [[-4, 3, -4, -3], [-4, 3, 4, 3], [0, 3, 3, 0], [1.5, 3, 3, 1.5], [0, 0, 0, 0]]
    found = crosses_wall(torch.tensor(segments).view(-1, 2, 2), Maze.of("umaze"))
    assert found.tolist() == [True, False, True, False, True]


@pytest.mark.parametrize("thickness", [4, 0.5])
def test_it_agrees_with_walking_along_the_segment(thickness):
    segments = torch.rand(300, 1, 2) * 20 - 10 + torch.rand(300, 2, 2) * 6 - 3
    points = segments[:, :1].lerp(segments[:, 1:], torch.linspace(0, 1, 400)[:, None])
    centres, halves = (
        torch.tensor(part).float() for part in Maze.of("medium", 4, thickness).boxes()
    )
    depth = (halves - (points[:, :, None] - centres).abs()).amin(-1).amax((1, 2))
    found = crosses_wall(segments, Maze.of("medium", 4, thickness))
    assert 20 < found.sum() < 270
    assert found[depth > 0].all()
    assert not found[depth < -0.02].any()


def test_a_u_with_one_gap_mended_and_one_bridged_through_the_wall():
    """A node in each cell, in order. The bridge's new node is on the floor, so only one of its two
    links crosses the wall."""
    pos = torch.tensor([[-4, 4], [0, 4], [4, 4], [4, 0], [4, -4], [0, -4], [-4, -4], [-4, 2.1]])
    edges = torch.tensor([[0, 1], [2, 3], [3, 4], [5, 6], [1, 2], [0, 7], [7, 6]]).T
    graph = Data(x=pos, pos=pos, edge_index=torch.cat([edges, edges.flip(0)], 1))
    graph.imagined, graph.bridge = (torch.arange(7) > 3).repeat(2), (torch.arange(8) == 7).long()
    observed = keep_edges(graph, ~graph.imagined)
    assert score_graph(
        graph, observed, Maze.of("umaze"), lambda points: nearest(points, pos[:7])
    ) == {
        "imagined_edges": 6,
        "precision": pytest.approx(2 / 3),
        "strict_precision": pytest.approx(1 / 3),
        "recall": 0.5,
        "connected": pytest.approx((5**2 + 2**2) / 7**2),
    }
