seed: 0
data: null
env:
  maze: umaze
  robot: ant
  episode_steps: 1000
  backend: null
  max_contacts: 48
  max_constraints: 160
explorer:
  steps: 600000
  batch_size: 1024
  learning_rate: 0.0006
  final_learning_rate_ratio: 1.0
  hidden:
  - 128
  - 128
  muon_learning_rate: 0.006
  num_envs: 512
  rollout_steps: 16
  epochs: 3
  gamma: 0.98
  gae_lambda: 0.9
  clip: 0.2
  max_grad_norm: 1.0
  noise: 0.28
  final_noise: 0.24
  goal_bonus: 0.0
  fall_penalty: 1.0
  final_fall_penalty: 1.0
  effort_penalty: 0.025
  exact_share: 0.0
  warm_start: false
  heading_steps: 50
collect:
  num_envs: 256
  steps: 400
  noise: 0.15
encoder:
  steps: 2000
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  latent_size: 32
  head_hidden:
  - 128
  decoder_hidden:
  - 128
  mask_probability: 0.3
  window: 32
  temperature: 0.1
  contrastive_weight: 1.0
  forward_weight: 0.5
  inverse_weight: 0.125
  reconstruction_weight: 0.05
  alignment_weight: 0.1
graph:
  nodes: 400
  latents: masked
  iterations: 25
  span: 8
  directed: false
  weights: distance
  clearance: 1.25
  exposure_cost: 6.0
forward:
  steps: 1000
  batch_size: 128
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  members: 5
  horizon: 3
  decay: 0.5
inverse:
  steps: 1000
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  horizon: 10
  source: paths
imagination:
  forward: true
  inverse: true
  samples: 32
  steps: 6
  min_votes: 3
  cost: 3.0
planner:
  mode: lookahead
  lookahead: 1.75
  threshold: 0.25
  bridge: inverse
policy:
  steps: 8000000
  batch_size: 2048
  learning_rate: 0.0006
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  muon_learning_rate: 0.007
  num_envs: 1024
  rollout_steps: 16
  epochs: 3
  gamma: 0.98
  gae_lambda: 0.9
  clip: 0.2
  max_grad_norm: 1.0
  noise: 0.24
  final_noise: 0.12
  goal_bonus: 1.0
  fall_penalty: 2.0
  final_fall_penalty: 14.0
  effort_penalty: 0.025
  exact_share: 0.06
  warm_start: true
evaluation:
  episodes: 256
trainer: {}
