"""Revising a graph from how often its edges were attempted and walked."""

import torch
from scipy import stats
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.graph.edits import bridge_numbers, crossings, edge_weights, keep_edges, keep_nodes
from mirage_tl.graph.metric import Metric, node_goals
from mirage_tl.graph.unconfirmed import without_tolls

_PRIOR_SUCCESSES = 2
_WALKS_TO_CONFIRM = 3
_SIGNIFICANCE = 0.05


def revised(graph: Data, attempts: Tensor, successes: Tensor, metric: Metric) -> Data:
    """A copy that has learned from these further [edges] counts. It bears no tolls.

    An edge's cost is multiplied by the tries that it takes to walk it. An imagined edge that is
    mostly walked is `confirmed`, and loses its surcharge. One that fails is removed, with the rest
    of its bridge. An observed edge is never removed: the data shows that it can be walked.
    """
    graph = without_tolls(graph)
    if "attempts" not in graph:
        graph.prior_weight, graph.attempts, graph.successes = graph.edge_weight, 0, 0
    attempts, successes = graph.attempts + attempts, graph.successes + successes
    confirmed = graph.imagined & (successes >= _WALKS_TO_CONFIRM) & (2 * successes >= attempts)
    weight = torch.where(
        confirmed, edge_weights(graph, graph.edge_index, metric), graph.prior_weight
    )
    graph.edge_weight = weight * (attempts + _PRIOR_SUCCESSES) / (successes + _PRIOR_SUCCESSES)
    graph.update({"attempts": attempts, "successes": successes, "confirmed": confirmed})
    return _without(graph, _hopeless(graph))


def _hopeless(graph: Data) -> Tensor:
    """[edges]: imagined, with a success rate significantly below half that of observed edges.

    Comparing the two keeps a policy that fails everywhere from removing any edge.
    """
    observed = ~graph.imagined
    usual = float(graph.successes[observed].sum() / graph.attempts[observed].sum().clamp(min=1))
    chance = stats.binom.cdf(graph.successes.cpu(), graph.attempts.cpu(), usual / 2)
    return graph.imagined & (graph.edge_weight.new_tensor(chance) < _SIGNIFICANCE)


def _without(graph: Data, hopeless: Tensor) -> Data:
    label, bridge = crossings(graph), bridge_numbers(graph)
    failed = [graph.failed] if "failed" in graph else [node_goals(graph)[graph.edge_index.T[:0]]]
    gone = torch.zeros_like(hopeless)
    for crossing in label[hopeless].unique():
        edges = (label == crossing) & graph.imagined
        chain = graph.edge_index[:, edges].T.flatten()  # in order, and then perhaps back
        failed.append(node_goals(graph)[chain[bridge[chain] == 0][None, :2]])
        gone |= edges
    dropped = torch.isin(-bridge, label[gone]) & (bridge > 0)
    return keep_nodes(keep_edges(graph, ~gone), ~dropped).update({"failed": torch.cat(failed)})
