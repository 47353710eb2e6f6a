title: MIRAGE's graph and L3P's landmarks, under the shipped policy
seeds: [0]
overrides: [evaluation.episodes=64]
conditions:
  U: []
  Medium: [env.maze=medium, l3p.steps=400000, l3p.landmarks=80]
runs:
  graph: {config: gaps}
  graph, commit and bar: {config: gaps, overrides: [planner.mode=commit]}
  landmarks: {config: landmarks}
