# The shipped policy, unchanged, over a new graph with bridging on: only the graph can matter.
explorer: {start_from: umaze, steps: 0}
policy: {steps: 0}
