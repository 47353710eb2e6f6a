"""k-means on the points' own device."""

import torch
from torch import Tensor

from mirage_tl.blocks import in_blocks

_BLOCK = {"cpu": 2**20, "cuda": 2**27}  # distances held at once
_MAX_POINTS = 2**20  # more than these are sampled
_SEEDING_POINTS = 32  # per cluster
_SEEDING_ROUNDS = 64
_FIRST_POINTS = 2**17  # as many as these are always used, and at least 16 for each cluster
_FIRST_PER_CLUSTER = 16


def nearest(points: Tensor, centroids: Tensor) -> Tensor:
    """Eq. 4: the index of the nearest centroid to each of [..., d] points."""
    # argmin |z - c|² = argmin |c|²/2 - z·c
    half_norms = centroids.square().sum(-1) / 2
    found = in_blocks(
        lambda block: torch.addmm(half_norms, block, centroids.T, alpha=-1).min(-1)[1],
        points.flatten(end_dim=-2),
        _BLOCK.get(points.device.type, 2**20) // len(centroids),
    )
    return found.view(points.shape[:-1])


def cluster_means(values: Tensor, cluster: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """Each cluster's mean of [n, d] values (zero if it is empty), and its size."""
    sizes = torch.bincount(cluster, minlength=clusters)
    sums = values.new_zeros(clusters, values.shape[1]).index_add_(0, cluster, values)
    return sums / sizes.clamp(min=1)[:, None], sizes


def kmeans(points: Tensor, clusters: int, iterations: int, start: Tensor | None = None) -> Tensor:
    """[clusters, d] centroids, by Lloyd's algorithm from this start or from k-means++'s.

    Early iterations only need a rough idea of the data, so they see a sample, which grows.
    """
    points = points[torch.randperm(len(points), device=points.device)[:_MAX_POINTS]]
    centroids = _spread_out_points(points, clusters) if start is None else start
    for left in reversed(range(iterations)):
        sample = points[: max(_FIRST_POINTS, _FIRST_PER_CLUSTER * clusters, len(points) >> left)]
        means, sizes = cluster_means(sample, nearest(sample, centroids), clusters)
        centroids = torch.where(sizes[:, None] > 0, means, centroids)
    return centroids


def _spread_out_points(shuffled: Tensor, count: int) -> Tensor:
    """k-means++ on a sample: each point is drawn by its squared distance from those before.

    Several are drawn in each round, so that the distances come from a matrix product.
    """
    pool = shuffled[: _SEEDING_POINTS * count]
    chosen, gaps = [pool[:1]], torch.full_like(pool[:, 0], torch.inf)
    for share in torch.arange(count - 1).tensor_split(min(count, _SEEDING_ROUNDS)):
        if len(share):
            newest = chosen[-1][nearest(pool, chosen[-1])]
            gaps = gaps.minimum((pool - newest).square_().sum(-1))
            chosen.append(pool[torch.multinomial(gaps + 1e-30, len(share))])
    return torch.cat(chosen)
