# The paper's inputs, reward and planner, scaled down to a CPU and about 3M steps in all.
recipe: paper
collect: {num_envs: 256, steps: 400}
encoder:
  steps: 2000
  batch_size: 256
  learning_rate: 2e-3
  final_learning_rate_ratio: 0.03
  hidden: [256, 256]
  head_hidden: [128]
  decoder_hidden: [128]
forward: {steps: 1000, batch_size: 128, learning_rate: 2e-3, hidden: [128, 128]}
inverse: {steps: 1000, learning_rate: 2e-3, hidden: [256, 256]}
policy:
  steps: 2100000
  num_envs: 256
  batch_size: 1024
  epochs: 4
  hidden: [128, 128]
  exact_share: 0.06
trainer: {log_every_n_steps: 2}
