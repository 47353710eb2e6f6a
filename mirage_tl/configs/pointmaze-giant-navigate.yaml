# Collects OGBench's dataset of this name again, trains on it and scores.
recipe: offline-graph
stages: [trajectories, encoder, graph, imagination, policy]
env: {class_path: mirage_tl.envs.benchmark.BenchmarkTask, id: pointmaze-giant-v0}
collect: {class_path: mirage_tl.runs.regenerate.Regenerate, dataset: pointmaze-giant-navigate}
