"""Clustering, edges, shortest paths and imagination: tensors in, tensors out, on any device."""
