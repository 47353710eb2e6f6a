"""The graph of the events that the data holds, and plans as graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.events.search import Plan, Search, state_keys
from mirage_tl.events.space import NO_EVENT, EventSpace
from mirage_tl.parts.base import Stage

_FIELDS = ("x", "observation", "kind", "edge_weight", "imagined")


class EventGraph(Stage):
    """A node for each state between the data's events, and an edge of cost 1 for each event.

    `x` is a node's state, and `kind` is an edge's.
    """

    def build(self, trajectories: TensorDict, events: Mapping[str, Tensor]) -> Data:
        space, known = EventSpace(events), events["kind"] != NO_EVENT
        rows = torch.stack([events["begin"], events["end"]])[:, known].flatten()
        states = space.encode(observations := trajectories["observation"][rows].float())
        keys, node = state_keys(space, states).unique(return_inverse=True)
        first = torch.zeros_like(keys).scatter_reduce(
            0, node, torch.arange(len(node)), "amin", include_self=False
        )
        ends_and_kind = torch.cat([node.view(2, -1), events["kind"][None, known]]).unique(dim=1)
        count = ends_and_kind.shape[1]
        return Data(
            x=states[first],
            observation=observations[first],
            edge_index=ends_and_kind[:2],
            kind=ends_and_kind[2],
            edge_weight=torch.ones(count),
            imagined=torch.zeros(count, dtype=torch.bool),
        )


def joined(graphs: Sequence[Data]) -> Data:
    """One graph that holds these side by side."""
    firsts = np.cumsum([0, *(each.num_nodes for each in graphs[:-1])]).tolist()
    values = {key: torch.cat([each[key] for each in graphs]) for key in _FIELDS}
    edges = [each.edge_index + first for each, first in zip(graphs, firsts, strict=True)]
    return Data(**values, edge_index=torch.cat(edges, dim=1))


def as_graph(plan: Plan, space: EventSpace, like: Tensor, observed: Data) -> Data:
    """A plan's states in a line. The rest of each node's observation is that of `like`.

    A hop is imagined unless the `observed` graph has an edge between the same states.
    """
    nodes = torch.arange(len(plan.states), device=like.device)
    ours, theirs = state_keys(space, plan.states), state_keys(space, observed.x)
    sources, ends = theirs[observed.edge_index]
    is_observed = ((ours[:-1, None] == sources) & (ours[1:, None] == ends)).any(-1)
    return Data(
        x=plan.states,
        observation=space.decode(plan.states, like),
        edge_index=torch.stack([nodes[:-1], nodes[1:]]),
        kind=plan.kinds,
        edge_weight=plan.costs,
        imagined=~is_observed,
    )


class ObservedSearch(Search):
    """A control that imagines nothing: it follows the data's events from the nearest node.

    It makes for the node that is nearest the goal, among those that it can reach.
    """

    def __init__(self, forward_model: Any, inverse_model: Any, graph: Data) -> None:
        super().__init__(forward_model, inverse_model)
        self._graph = graph = graph.clone().cpu()
        seen, shape = ~graph.imagined, (graph.num_nodes, graph.num_nodes)
        edges = graph.edge_index[:, seen]
        self._kinds = dict(
            zip(map(tuple, edges.T.tolist()), graph.kind[seen].tolist(), strict=True)
        )
        self._nodes = edges.unique().numpy()
        self._edges = csr_array((np.ones(edges.shape[1]), edges.int().numpy()), shape)

    def _apart(self, state: Tensor) -> np.ndarray:
        """[nodes]: the objects and switches that differ, with ties broken by distance."""
        states = self._graph.x.to(state.device)
        distance = (states - state).norm(dim=-1)
        return (self.space.differences(states, state) + distance / (1 + distance)).numpy(force=True)

    def events(self, start: Tensor, goal: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor, int]:
        here = int(self._nodes[self._apart(start)[self._nodes].argmin()])
        costs, before = dijkstra(self._edges, indices=here, return_predecessors=True)
        path, kinds = (
            [int(np.where(np.isfinite(costs), self._apart(goal), np.inf).argmin())],
            list[int](),
        )
        while path[0] != here:
            path.insert(0, int(before[path[0]]))
            kinds.insert(0, self._kinds[path[0], path[1]])
        kind, states = start.new_tensor(kinds, dtype=torch.long), self._graph.x[path][1:].to(start)
        return kind, self.space.place_of(states, kind), 0
