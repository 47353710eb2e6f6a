title: MIRAGE's graph and L3P's landmarks, under the shipped policy
seeds: [0]
overrides: [evaluation.episodes=64]
conditions:
  U: []
  Medium: [env.maze=medium]
runs:
  graph: {config: gaps}
  graph, commit and bar: {config: gaps, overrides: [planner.mode=commit]}
  landmarks: {config: landmarks}
  landmarks, replanning at every step: {config: landmarks, overrides: [planner.mode=lookahead]}
