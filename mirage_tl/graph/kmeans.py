"""k-means on the points' own device."""

import torch
from torch import Tensor

from mirage_tl.blocks import in_blocks

_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**27  # distances held at once
_MANY_ROWS = 16
_SEEDING_ROUNDS = 64
_FEW, _PLENTY = 32, 256  # points for each cluster, in the first iterations and in the last
_ALWAYS_USED = 2**17  # points, in the last
_DOUBLE_EVERY = 4  # iterations
_OVERSHOOT = 1.8  # any step short of twice the way to the mean still lowers the inertia
_PLAIN_ITERATIONS = 3  # the last, which stop at the means


def nearest(points: Tensor, centroids: Tensor) -> Tensor:
    """Eq. 4: the index of the nearest centroid to each of [..., d] points."""
    # argmin |z - c|² = argmin |c|²/2 - z·c. Far from the origin, those two terms would cancel.
    origin = centroids.mean(0)
    centred = (centroids - origin).float()
    half_norms = centred.square().sum(-1) / 2
    found = in_blocks(
        lambda z: _argmin(torch.addmm(half_norms, (z - origin).float(), centred.T, alpha=-1)),
        points.flatten(end_dim=-2),
        (_CPU_BLOCK if points.is_cpu else _GPU_BLOCK) // len(centroids),
    )
    return found.view(points.shape[:-1])


def _argmin(rows: Tensor) -> Tensor:
    """NumPy's is vectorised, and ten times as fast. A trace of one robot's step cannot see it."""
    if rows.is_cpu and rows.dtype == torch.float32 and len(rows) >= _MANY_ROWS:
        return torch.from_numpy(rows.numpy(force=True).argmin(-1))
    return rows.min(-1)[1]


def cluster_means(values: Tensor, cluster: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """Each cluster's mean of [n, d] values (zero if it is empty), and its size."""
    sizes = torch.bincount(cluster, minlength=clusters)
    sums = values.new_zeros(clusters, values.shape[1], dtype=torch.float64)
    rows = 1 + _CPU_BLOCK // values.shape[1]
    for block, members in zip(values.split(rows), cluster.split(rows), strict=True):
        sums.index_add_(0, members, block.double())
    return (sums / sizes.clamp(min=1)[:, None]).to(values.dtype), sizes


def kmeans(points: Tensor, clusters: int, iterations: int, start: Tensor | None = None) -> Tensor:
    """[clusters, d] centroids, by Lloyd's algorithm from this start or from k-means++'s.

    Early iterations only need a rough idea of the data, so they see a sample, which grows.
    They also move each centroid past its mean, since that is where it is heading.
    """
    most = max(_ALWAYS_USED, _PLENTY * clusters)
    points = points[torch.randperm(len(points), device=points.device)[:most]]
    origin = points.mean(0)
    points = (points - origin).float()
    centroids = _spread_out_points(points, clusters) if start is None else (start - origin).float()
    for left in reversed(range(iterations)):
        sample = points[: max(_FEW * clusters, len(points) >> left // _DOUBLE_EVERY)]
        means, sizes = cluster_means(sample, nearest(sample, centroids), clusters)
        moved = centroids.lerp(means, _OVERSHOOT if left >= _PLAIN_ITERATIONS else 1.0)
        centroids = torch.where(sizes[:, None] > 0, moved, centroids)
    return centroids + origin


def _spread_out_points(shuffled: Tensor, count: int) -> Tensor:
    """k-means++ on a sample: each point is drawn by its squared distance from those before.

    Several are drawn in each round, so that the distances come from a matrix product.
    """
    pool = shuffled[: _FEW * count]
    chosen, gaps = [pool[:1]], torch.full_like(pool[:, 0], torch.inf)
    for share in torch.arange(count - 1).tensor_split(min(count, _SEEDING_ROUNDS)):
        if len(share):
            newest = chosen[-1][nearest(pool, chosen[-1])]
            gaps = gaps.minimum((pool - newest).square_().sum(-1))
            chosen.append(pool[torch.multinomial(gaps + 1e-30, len(share))])
    return torch.cat(chosen)
