"""Ways to choose bridges that need no world model."""

from types import ModuleType

import torch
from torch import Tensor

from mirage_tl.errors import InputError


def ranked_pairs(
    points: Tensor, wanted: Tensor, method: str, neighbours: int, radius: float
) -> Tensor:
    """[2, n]: those of the [from, to] `wanted` pairs of points that a method offers, best first."""
    if (library := proximity_library(method)) is None:
        pairs = wanted.nonzero().T
    elif method == "knn":
        pairs = library.knn_graph(points, neighbours, flow="target_to_source")
    else:  # it would silently keep only 32 neighbours of each node
        pairs = library.radius_graph(points, radius, max_num_neighbors=len(points))
    pairs = pairs[:, wanted[*pairs]]
    if method == "random":
        return pairs[:, torch.randperm(pairs.shape[1], device=pairs.device)]
    return pairs[:, (points[pairs[0]] - points[pairs[1]]).norm(dim=-1).argsort(stable=True)]


def proximity_library(method: str) -> ModuleType | None:
    """torch-cluster, if the method needs it."""
    if method not in ("knn", "radius"):
        return None
    try:
        import torch_cluster
    except (ImportError, OSError) as error:  # OSError: it was built for another torch
        raise InputError(
            f"bridging.method={method} needs torch-cluster ({error}). With torch "
            "installed, run: pip install setuptools wheel && pip install --no-build-isolation "
            "torch-cluster. That is the `cluster` extra, and it compiles for about 15 minutes."
        ) from None
    return torch_cluster
