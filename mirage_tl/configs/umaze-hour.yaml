# An hour of two cores. A policy that has time to get fast looks further ahead, and values goals more.
# It also has a deeper network, and larger batches for less noisy updates.
explorer: {hidden: [192, 192, 192]}
policy:
  steps: 68000000
  hidden: [192, 192, 192]
  num_envs: 2048
  batch_size: 8192
  epochs: 2
  gamma: 0.985
  goal_bonus: 3
  effort_penalty: 0.015
planner: {lookahead: 2.25}
trainer: {limit_val_batches: 1, val_check_interval: 0.1}  # for the curve of goals against minutes
