"""L3P's graph: sparse points, the distance cut-off and the soft Floyd search."""

import torch
from torch import Tensor
from torch_geometric.data import Data

FAR = 1e6  # L: added to the cost of what must be avoided
_RELAXATIONS = 20


def sparsify(codes: Tensor, count: int) -> Tensor:
    """[count] rows of [n, d] codes: the first, and then each time the farthest from those taken."""
    distances = torch.cdist(codes, codes)
    gaps, taken = distances[0].clone(), [codes.new_zeros((), dtype=torch.long)]
    for _ in range(count - 1):
        taken.append(gaps.argmax())
        gaps = gaps.minimum(distances.index_select(0, taken[-1])[0])
    return torch.stack(taken)


def cut_off(steps: Tensor, limit: float | None) -> Tensor:
    """Adds L to the [..., n] choices above the limit. The cheapest is spared, so one is left."""
    if limit is None:
        return steps
    return steps + FAR * (steps > steps.amin(-1, keepdim=True).clamp(min=limit))


def edge_costs(steps: Tensor, limit: float | None) -> Tensor:
    """[from, to]: learned step counts as costs. Each node keeps its cheapest incoming edge."""
    others = steps.relu().fill_diagonal_(FAR)
    return cut_off(others.T, limit).T.contiguous().fill_diagonal_(0)


def _soft_minimum(routes: Tensor, temperature: float) -> Tensor:
    """Σₖ softmax(−u/τ)ₖ uₖ, along the last axis."""
    least = routes.amin(-1, keepdim=True)
    # Beyond this a weight is under e⁻³⁰, and would become a denormal number, which is slow.
    excess = (routes - least).clamp_(max=30 * temperature)
    return least[..., 0] + torch.linalg.vecdot((excess / -temperature).softmax(-1), excess)


def soft_floyd(costs: Tensor, temperature: float) -> Tensor:
    """[relaxations, from, to]: the costs before each dᵢⱼ ← softminₖ (dᵢₖ + dₖⱼ)."""
    tables = [costs]
    for _ in range(_RELAXATIONS - 1):
        tables.append(_soft_minimum(tables[-1][:, None] + tables[-1].T, temperature))
    return torch.stack(tables)


def costs_to_goal(tables: Tensor, last_leg: Tensor, temperature: float) -> Tensor:
    """[goals, n]: the column that `soft_floyd` would give a goal with these incoming edges.

    No route leads on from a goal, so the landmarks' own tables serve every goal.
    """
    costs = last_leg
    for table in tables:
        through = torch.cat([table + costs[:, None], costs[..., None]], dim=-1)
        costs = _soft_minimum(through, temperature)
    return costs


def landmark_graph(codes: Tensor, positions: Tensor, steps: Tensor, limit: float | None) -> Data:
    """The edges that the cut-off leaves, with step counts as their weights."""
    costs = edge_costs(steps, limit)
    edges = (costs < FAR).fill_diagonal_(False).nonzero().T
    imagined = torch.zeros_like(edges[0], dtype=torch.bool)
    return Data(codes, edges, pos=positions, edge_weight=costs[*edges], imagined=imagined)
