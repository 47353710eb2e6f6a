title: L3P in the large point maze, between far-apart cells
table: success
seeds: [0]
runs:
  L3P: {config: l3p-pointmaze-large}
  hindsight replay, no planner: {config: l3p-pointmaze-large, overrides: [planner.source=none]}
  replanning at every step: {config: l3p-pointmaze-large, overrides: [planner.mode=lookahead]}
  no cut-off: {config: l3p-pointmaze-large, overrides: [planner.cutoff=null]}
