"""Edges and routes that the data never showed, from the world models (sections 3.5 and 3.6)."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch_geometric.data import Data

from mirage_tl.graph.edits import distinct_edges, with_new_edges
from mirage_tl.graph.kmeans import nearest
from mirage_tl.graph.metric import Metric, all_distances
from mirage_tl.graph.paths import shortest_paths

_ROLLOUTS_AT_ONCE = 4096
_BRIDGE_ROUNDS = 8
_BRIDGE_STEPS = 10
_BRIDGE_SAMPLES = 80
_POLICY_STEPS, _STEPS_PER_WAYPOINT = 50, 5


class Forward(Protocol):
    def imagine(
        self, latent: Tensor, samples: int, steps: int, generator: torch.Generator
    ) -> Tensor:
        """[n, samples, steps, latent]: where random actions lead from [n, latent]."""

    def predict(self, latent: Tensor, action: Tensor) -> Tensor:
        """[n, latent]: the next latents."""


class Inverse(Protocol):
    def imagine(self, start: Tensor, target: Tensor) -> Tensor:
        """[n, steps, latent]: waypoints between [n, latent] ends, finishing at the target."""


def inverse_route(graph: Data, model: Inverse, start: Tensor, goal: Tensor) -> Tensor:
    """[n, steps] nodes that lead from the start nodes to the goal nodes, and end at them."""
    return nearest(model.imagine(graph.x[start], graph.x[goal]), graph.x)


def forward_route(graph: Data, model: Forward, start: Tensor, goal: Tensor) -> Tensor:
    """As `inverse_route`, by shooting: of the nodes that rollouts pass, go on from the one whose
    latent is nearest the goal's."""
    generator = torch.Generator(start.device).manual_seed(0)  # plans repeat exactly
    node, route = start, []
    for _ in range(_BRIDGE_ROUNDS):
        latents = model.imagine(graph.state_x[node], _BRIDGE_SAMPLES, _BRIDGE_STEPS, generator)
        passed = nearest(latents, graph.state_x).flatten(1)
        best = (graph.x[passed] - graph.x[goal, None]).norm(dim=-1).argmin(1, keepdim=True)
        node = passed.gather(1, best)[:, 0]
        route.append(node)
    return torch.stack([*route, goal], dim=1)


def policy_route(
    graph: Data, model: Forward, latent: Tensor, goal: Tensor, policy: Callable[[Tensor], Tensor]
) -> Tensor:
    """As `inverse_route`, from [n, latent] states: the nodes that the policy would pass."""
    path = []
    for _ in range(_POLICY_STEPS):
        latent = model.predict(latent, policy(latent))
        path.append(latent)
    waypoints = torch.stack(path[_STEPS_PER_WAYPOINT - 1 :: _STEPS_PER_WAYPOINT], dim=1)
    return torch.cat([nearest(waypoints, graph.state_x), goal[:, None]], dim=1)


def with_inverse_edges(graph: Data, model: Inverse, cost: float, metric: Metric) -> Data:
    """A copy in which the inverse model's waypoints join all parts, at `cost` times the usual.

    The parts of a `directed` graph gain no way back.
    """
    known = -1
    while graph.num_edges > known and (gaps := _narrowest_gaps(graph)).numel():
        (start, goal), known = gaps, graph.num_edges
        route = inverse_route(graph, model, start, goal)
        chains = torch.cat([start[:, None], route, goal[:, None]], dim=1)
        graph = with_new_edges(graph, _links(chains), cost, metric)
    return graph


def forward_edges(graph: Data, model: Forward, samples: int, steps: int, min_votes: int) -> Tensor:
    """[2, n]: the moves between nodes that random actions make at least `min_votes` times.

    From each node, `samples` sequences of `steps` actions are rolled through the model.
    """
    device = graph.x.device
    generator = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
    links = []
    nodes = torch.arange(graph.num_nodes, device=device)
    for start in nodes.split(max(1, _ROLLOUTS_AT_ONCE // samples)):
        latents = model.imagine(graph.state_x[start], samples, steps, generator)
        first = start.view(-1, 1, 1).expand(-1, samples, 1)
        links.append(_links(torch.cat([first, nearest(latents, graph.state_x)], dim=-1)))
    edges, _, votes = distinct_edges(torch.cat(links, dim=1), graph.num_nodes)
    return edges[:, votes >= min_votes]


def _narrowest_gaps(graph: Data) -> Tensor:
    """[2, n]: for each strongly connected part, its nearest pair in latent space with no path."""
    cost, _ = shortest_paths(graph.edge_index, graph.edge_weight, graph.num_nodes)
    reaches = cost.T.isfinite()  # [start, goal]
    joined = reaches | reaches.T if graph.directed else reaches
    gap, goal = all_distances(graph.x, graph.x).masked_fill(joined, torch.inf).min(dim=1)
    part = (reaches & reaches.T).byte().argmax(dim=1)  # named by its first node
    narrowest = gap.scatter_reduce(0, part, gap, "amin")[part]
    start = (gap.isfinite() & (gap == narrowest)).nonzero()[:, 0]
    return torch.stack([start, goal[start]])


def _links(chains: Tensor) -> Tensor:
    """[2, n]: the moves between distinct nodes along [..., steps] chains."""
    links = torch.stack([chains[..., :-1].flatten(), chains[..., 1:].flatten()])
    return links[:, links[0] != links[1]]
