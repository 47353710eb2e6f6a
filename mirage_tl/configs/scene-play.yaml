# Collects a part of OGBench's dataset of this name again, trains on it and scores.
recipe: offline-events
stages: [trajectories, events, graph, forward, inverse, imagination, policy]
env: {class_path: mirage_tl.envs.benchmark.BenchmarkTask, id: scene-v0}
collect:
  class_path: mirage_tl.runs.regenerate.RegeneratePlay
  dataset: scene-play
  transitions: 150000
