# The U maze under the shipped policy, unchanged, with no imagination: only the graph can matter.
explorer: {start_from: umaze, steps: 0}
imagination: {forward: false, inverse: false}
planner: {bridge: none}
policy: {steps: 0}
