import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch_geometric.data import Data

from mirage_tl.errors import InputError
from mirage_tl.graph.edits import with_imagined
from mirage_tl.graph.feedback import revised
from mirage_tl.graph.metric import Euclidean
from mirage_tl.graph.paths import shortest_paths
from mirage_tl.maze.baselines import ranked_pairs
from mirage_tl.maze.bridges import Bridger, count_bridges

needs_cluster = pytest.mark.skipif(not find_spec("torch_cluster"), reason="needs the cluster extra")


class Models:
    """Straight proposals. One that passes between the two rows is as uncertain as a wall."""

    length = 0.5

    def __init__(self, floor=0.25, wall=2.0):
        self.floor, self.wall = floor, wall

    def propose(self, nodes, pairs, points):
        start, end = nodes[pairs][:, :, None]
        return start.lerp(end, torch.linspace(0, 1, points)[:, None])

    def uncertainty(self, courses):
        return torch.where(courses[:, 0, 1] == courses[:, -1, 1], self.floor, self.wall)


def graph_of(points, pairs, directed=False):
    pos, edges = torch.tensor(points).float(), torch.tensor(pairs).T
    edges = edges if directed else torch.cat([edges, edges.flip(0)], dim=1)
    weight = (pos[edges[0]] - pos[edges[1]]).norm(dim=-1)
    graph = Data(x=pos, pos=pos, edge_index=edges, edge_weight=weight, imagined=weight < 0)
    return graph.update({"exposure": torch.zeros(len(pos)), "directed": torch.tensor(directed)})


def hairpin():
    """Two rows 3 m apart, joined at the right. The lower has a gap from x = 1 to 5."""
    points = [[0, 0], [1, 0], [5, 0], [12, 0], [12, 3], [5, 3], [1, 3]]
    return graph_of(points, [[0, 1], [2, 3], [3, 4], [4, 5], [5, 6]])


def bridger(models=None, **settings):
    encoder = SimpleNamespace(encode_goal=torch.neg)
    return Bridger(max_length=10, **settings).build(models or Models(), encoder, Euclidean())


def test_a_gap_gets_new_nodes_and_a_wall_does_not():
    """A lone proposal's uncertainty is pooled with a wall's: (0.25 + 1.5) / 2."""
    graph = bridger()(hairpin())
    assert graph.pos[7:].tolist() == [[x / 2, 0] for x in range(3, 10)]
    assert torch.equal(graph.x[7:], -graph.pos[7:])
    assert graph.bridge.tolist() == [0] * 7 + [1] * 7
    start, end = graph.pos[graph.edge_index[:, graph.imagined]]
    torch.testing.assert_close(
        graph.edge_weight[graph.imagined], 1.875 * (end - start).norm(dim=-1)
    )
    assert len(graph.edge_index.unique(dim=1).T) == graph.num_edges
    assert [[1, 0], [1, 3]] in graph.refused.tolist()
    assert (graph.refused[:, 0, 1] != graph.refused[:, 1, 1]).all()


@pytest.mark.parametrize(
    ("max_doubt", "bridges"),
    [(0.4, 0), (0.5, 1), (0.9, 3)],
    ids=["none", "a last resort alone", "shortcuts too"],
)
def test_more_doubt_is_borne_where_there_is_no_route(max_doubt, bridges):
    assert count_bridges(bridger(Models(wall=0.25), max_doubt=max_doubt)(hairpin())) == bridges


def test_a_whole_graph_is_left_as_it_is():
    graph = graph_of([[0, 0], [1, 0], [2, 0]], [[0, 1], [1, 2]])
    bridged = bridger()(graph)
    assert torch.equal(bridged.edge_index, graph.edge_index)
    assert "bridge" not in bridged


def test_two_nodes_at_one_position_are_joined():
    graph = graph_of([[0, 0], [1, 0], [1, 0], [2, 0]], [[0, 1], [2, 3]])
    assert count_bridges(bridger(max_doubt=1)(graph)) == 1


def test_a_directed_graph_gets_a_way_on_across_a_gap_and_no_way_back_along_a_route():
    points = [[0, 0], [0.5, 0], [1, 0], [2, 0], [2.5, 0]]
    graph = bridger()(graph_of(points, [[0, 1], [1, 2], [3, 4]], directed=True))
    cost = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)[0].T
    assert cost[0, 4].isfinite()
    assert cost[[1, 2, 4], [0, 1, 3]].isinf().all()


def test_bridges_are_the_same_far_from_the_origin():
    near, far = hairpin(), hairpin()
    far.pos = far.pos + 2**14
    near, far = bridger()(near), bridger()(far)
    assert torch.equal(near.edge_index, far.edge_index)
    torch.testing.assert_close(near.pos, far.pos - 2**14)


def test_the_ensemble_also_checks_other_imagined_edges():
    graph = graph_of([[0, 0], [1, 0], [2, 0], [1, 1], [9, 0]], [[0, 1]])
    graph = with_imagined(graph, torch.tensor([[1, 1, 1], [2, 3, 4]]), torch.ones(3))
    checked = bridger().without_uncertain(graph)
    assert checked.edge_index.T[checked.imagined].tolist() == [[1, 2]]
    assert checked.refused.tolist() == [[[1, 0], [1, 1]], [[1, 0], [9, 0]]]


@pytest.mark.parametrize("method", ["random", "nearest"])
def test_a_baseline_lays_as_many_bridges_as_the_models_would(method):
    assert count_bridges(bridger(method=method)(hairpin())) == 1
    assert count_bridges(bridger(method=method, budget=2)(hairpin())) == 2
    assert count_bridges(bridger(method=method, budget=0)(hairpin())) == 0


def test_the_nearest_pair_is_through_the_wall_and_is_not_tried_again_once_it_fails():
    graph = bridger(method="nearest")(hairpin())
    assert graph.pos[7:, 0].tolist() == [1] * 5
    failing = 10 * (graph.edge_index == 9).any(0)
    graph = revised(graph, failing + ~graph.imagined, (~graph.imagined).long(), Euclidean())
    assert graph.failed.tolist() == [[[1, 0], [1, 3]]]
    assert torch.equal(graph.pos, hairpin().pos)
    assert torch.equal(graph.edge_index, hairpin().edge_index)
    again = bridger(method="nearest")(graph, budget=1)
    assert again.pos[7:, 0].tolist() == [5] * 5
    assert len(again.attempts) == len(again.prior_weight) == again.num_edges


@needs_cluster
@pytest.mark.parametrize("method", ["knn", "radius"])
def test_proximity_pairs_agree_with_all_the_distances(method):
    graph, wanted = Data(x=torch.rand(90, 3)), torch.rand(90, 90) < 0.8
    distance = (graph.x[:, None] - graph.x).norm(dim=-1).fill_diagonal_(torch.inf)
    limit = distance.kthvalue(5).values[:, None] if method == "knn" else 0.8
    pairs = ranked_pairs(graph.x, wanted, method, neighbours=5, radius=0.8)
    assert sorted(pairs.T.tolist()) == ((distance <= limit) & wanted).nonzero().tolist()
    assert (distance[*pairs].diff() > -1e-5).all()
    assert method == "knn" or pairs[0].bincount().max() > 32  # torch-cluster's own limit


@pytest.mark.parametrize("method", ["knn", "radius"])
def test_without_torch_cluster_it_says_how_to_install_it(method, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_cluster", None)
    with pytest.raises(InputError, match="pip install --no-build-isolation torch-cluster"):
        Bridger(method=method).check()


def test_the_ensemble_leaves_the_reverse_of_an_observed_edge():
    graph = graph_of([[0, 0], [9, 9]], [[0, 1]], directed=True)
    graph = with_imagined(graph, torch.tensor([[1], [0]]), torch.ones(1))
    assert bridger().without_uncertain(graph).num_edges == 2
