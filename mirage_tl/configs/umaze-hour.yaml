# An hour of two cores. A policy that has time to get fast looks further ahead, and values goals more.
policy: {steps: 64000000, gamma: 0.985, goal_bonus: 3, effort_penalty: 0.015}
planner: {lookahead: 2.25}
trainer: {limit_val_batches: 1, val_check_interval: 0.1}  # for the curve of goals against minutes
