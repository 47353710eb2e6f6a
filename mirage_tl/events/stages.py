"""The stages that imagine plans over events."""

from typing import Any, Literal

import torch
from torch_geometric.data import Data

from mirage_tl.envs.specs import Specs
from mirage_tl.events.graph import ObservedSearch, as_graph, joined
from mirage_tl.events.planner import EventPlanner
from mirage_tl.events.search import GreedySearch, ImaginedSearch, Search
from mirage_tl.parts.base import Stage
from mirage_tl.parts.values import Count, Whole

_NODES, _PROPOSALS = 2**21, 5


class EventImagination(Stage):
    """Adds some imagined plans to the observed graph, to show. A planner imagines its own."""

    plans: Whole = 4
    """Each joins two states from the data."""
    nodes: Count = 2**16
    """The most states that the search for each expands."""

    def build(self, graph: Data, forward: Any, inverse: Any) -> Data:
        search, graphs = ImaginedSearch(forward, inverse, self.nodes, _PROPOSALS), [graph]
        for start, goal in torch.randint(graph.num_nodes, (self.plans, 2)).tolist():
            plan = search(graph.x[start], graph.x[goal])
            graphs.append(as_graph(plan, search.space, graph.observation[start], graph))
        whole = joined(graphs)
        sizes = torch.tensor([each.num_nodes for each in graphs])
        whole.plan = torch.repeat_interleave(sizes).to(graph.x.device)  # 0 for an observed node
        return whole


class EventPlanning(Stage):
    """Gives the transform that plans over events."""

    stored = False

    source: Literal["imagined", "observed", "greedy"] = "imagined"
    """Plans pass through imagined states. The controls take only the data's own events, or only the
    inverse model's likeliest event."""
    nodes: Count = _NODES
    """The most states that a search expands. Each takes about 100 bytes, and 10 for each value."""
    proposals: Count = _PROPOSALS
    """The targets that a search tries for each object in each state."""
    settle: Count = 6
    """An event is over when nothing has moved for this many steps."""

    def build(self, specs: Specs, imagination: Data, forward: Any, inverse: Any) -> EventPlanner:
        search: Search
        if self.source == "imagined":
            search = ImaginedSearch(forward, inverse, self.nodes, self.proposals)
        elif self.source == "observed":
            search = ObservedSearch(forward, inverse, imagination)
        else:
            search = GreedySearch(forward, inverse)
        return EventPlanner(search, imagination, self.settle).expecting(specs)
