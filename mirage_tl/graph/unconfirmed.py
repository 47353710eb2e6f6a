"""An imagined edge is a hypothesis. Until execution confirms it, it is a route's last resort.

The rule lies in `edge_weight`, so that any search for shortest paths keeps it: an unconfirmed edge
bears a `toll`, which outweighs whatever it would save a route that trusted edges can serve.
"""

import torch
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.graph.edits import bridge_numbers, route_costs
from mirage_tl.graph.paths import shortest_paths

_MARGIN = 1e-4  # of the dearest route: far above the rounding of sums in single precision


def unconfirmed(graph: Data) -> Tensor:
    """[edges]: imagined, and not yet walked. The others are trusted."""
    return graph.imagined & ~graph.confirmed if "confirmed" in graph else graph.imagined


def with_tolls(graph: Data) -> Data:
    """A copy whose shortest paths keep to trusted edges wherever those give a route.

    Let T be the cost over trusted edges, and D that over all. A route from s to t whose first
    unconfirmed edge leads from u to v costs at least T(s, u) + weight + D(v, t). That edge's toll
    is twice the most by which this undercuts any T(s, t). So an edge that only joins what had no
    route bears none, and routes across a gap are as straight as any.

    A `jump` is no trusted route, since it may end elsewhere: its expected cost competes as it is.
    """
    graph = without_tolls(graph)
    if not (is_unconfirmed := unconfirmed(graph)).any():
        return graph
    (source, target), weight = graph.edge_index, graph.edge_weight
    is_trusted = ~(is_unconfirmed | graph.jump) if "jump" in graph else ~is_unconfirmed
    trusted = route_costs(graph, weight, is_trusted)
    # An edge whose own ends have a trusted route will lie on no shortest path.
    overall = route_costs(graph, weight, ~is_unconfirmed | trusted[source, target].isinf())
    to_beat = trusted.nan_to_num(posinf=-torch.inf)
    margin, graph.toll = _MARGIN * to_beat.max(), torch.zeros_like(weight)
    for u in source[is_unconfirmed].unique().tolist():
        # A start that u can reach in turn stands to save no more than u does itself.
        starts = trusted[:, u].isfinite() & trusted[u].isinf()
        starts[u] = True
        left = (to_beat[starts] - trusted[starts, u, None]).amax(0)  # [t]: max T(s, t) - T(s, u)
        (edges,) = (is_unconfirmed & (source == u)).nonzero(as_tuple=True)
        saving = (left - overall[target[edges]]).amax(1) - weight[edges]
        graph.toll[edges] = 2 * (saving + margin).relu()
    return graph.update({"edge_weight": weight + graph.toll})


def without_tolls(graph: Data) -> Data:
    """A copy whose routes try unconfirmed edges wherever those promise a shorter way."""
    graph = graph.clone()
    if "toll" in graph:
        graph.edge_weight = (graph.edge_weight - graph.pop("toll")).relu()
    return graph


def count_routes(graph: Data) -> dict[str, int]:
    """How many `routes` join two of the data's nodes, and how many are `unconfirmed_routes`.

    Such a route has at least one unconfirmed edge.
    """
    nodes, is_observed = graph.num_nodes, bridge_numbers(graph) == 0
    cost, hop = shortest_paths(graph.edge_index, graph.edge_weight, nodes)
    is_unconfirmed = torch.zeros_like(cost, dtype=torch.bool)
    is_unconfirmed[*graph.edge_index[:, unconfirmed(graph)]] = True
    rests = is_unconfirmed[torch.arange(nodes, device=hop.device), hop]  # [goal, start]
    for _ in range(nodes.bit_length()):  # each round doubles the hops that are accounted for
        rests, hop = rests | rests.gather(1, hop), hop.gather(1, hop)
    counted = (cost.isfinite() & is_observed & is_observed[:, None]).fill_diagonal_(False)
    return {"routes": int(counted.sum()), "unconfirmed_routes": int((rests & counted).sum())}


def describe_routes(counts: dict[str, int]) -> str:
    """What `count_routes` gives, as a sentence."""
    rests, routes = counts["unconfirmed_routes"], counts["routes"]
    return (
        f"{rests:,} of the graph's {routes:,} routes ({rests / max(routes, 1):.1%}) rest on "
        "imagined edges that no execution has confirmed."
    )
