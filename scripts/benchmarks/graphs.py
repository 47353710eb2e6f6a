"""k-means beside faiss and scikit-learn, and routes beside SciPy."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csgraph, csr_array
from scipy.spatial import KDTree

from benchmarks.measure import now, side_by_side
from mirage_tl.graph.kmeans import kmeans, nearest
from mirage_tl.graph.paths import shortest_paths

POINTS, WIDTH, ITERATIONS = 1_000_000, 64, 25
GOALS, NEIGHBOURS = 256, 16


def latents(device):
    """Points near a curved surface of 8 dimensions, on the unit sphere."""
    torch.manual_seed(0)
    surface = (torch.rand(POINTS, 8) @ torch.randn(8, WIDTH) + torch.randn(WIDTH)).sin()
    return F.normalize(surface + 0.05 * torch.randn_like(surface)).to(device)


def by_faiss(points, clusters):
    import faiss

    found = faiss.Kmeans(WIDTH, clusters, niter=ITERATIONS)
    found.train(points.numpy())
    return found.centroids


def by_scikit_learn(points, clusters):
    """Its full `KMeans` is several times slower than faiss."""
    from sklearn.cluster import MiniBatchKMeans

    found = MiniBatchKMeans(clusters, batch_size=4096, compute_labels=False, random_state=0)
    return found.fit(points.numpy()).cluster_centers_


def clustered(method, points, clusters):
    start = now()
    centroids = torch.as_tensor(method(points, clusters))
    elapsed, sample = now() - start, points[::5]
    inertia = (sample - centroids[nearest(sample, centroids)]).square().sum(-1).mean()
    return {"seconds": elapsed, "inertia": float(inertia)}


def clustering(device):
    points, methods = latents(device), {"kmeans": partial(kmeans, iterations=ITERATIONS)}
    if device == "cpu":
        methods |= {"faiss": by_faiss, "scikit-learn": by_scikit_learn}
    for clusters in (500, 5000):
        contenders = {name: partial(clustered, m, points, clusters) for name, m in methods.items()}
        slow = device == "cpu" and clusters > 500
        yield f"K = {clusters}", side_by_side(contenders, rounds=1 if slow else 3)


def floor_graph(nodes):
    """Random points on a square, each with edges to its nearest."""
    points = np.random.default_rng(0).random((nodes, 2))
    lengths, ends = KDTree(points).query(points, range(2, 2 + NEIGHBOURS))
    return np.stack([np.arange(nodes).repeat(NEIGHBOURS), ends.ravel()]), lengths.ravel()


def routes(device):
    for nodes in (500, 5000, 50_000):
        yield f"{nodes} nodes", _routes(nodes, device)


def _routes(nodes, device):
    (edges, lengths), goals, found = floor_graph(nodes), np.arange(GOALS), {}
    reverse = csr_array((lengths, edges[::-1]), shape=(nodes, nodes))
    edge_index, weight, ends = (torch.tensor(a, device=device) for a in (edges, lengths, goals))
    searches = {
        "shortest_paths": partial(shortest_paths, edge_index, weight.float(), nodes, ends),
        "SciPy": partial(csgraph.dijkstra, reverse, indices=goals, return_predecessors=True),
    }

    def timed(name):
        start = now()
        found[name] = searches[name]()[0]
        return {"milliseconds": 1000 * (now() - start)}

    figures = side_by_side({name: partial(timed, name) for name in searches})
    np.testing.assert_allclose(found["shortest_paths"].cpu(), found["SciPy"], rtol=1e-4)
    return figures
