seed: 0
data: null
env:
  maze: umaze
  wall_thickness: 4.0
  robot: ant
  episode_steps: 1000
  backend: null
  max_contacts: 48
  max_constraints: 160
view:
  size: 0
  noise: 0.3
  nuisance: 1.0
explorer:
  steps: 2000000
  batch_size: 1024
  learning_rate: 0.0006
  final_learning_rate_ratio: 0.05
  hidden:
  - 128
  - 128
  muon_learning_rate: 0.007
  num_envs: 512
  rollout_steps: 16
  epochs: 3
  gamma: 0.98
  gae_lambda: 0.9
  clip: 0.2
  max_grad_norm: 1.0
  noise: 0.26
  final_noise: 0.14
  symmetry: true
  learned_noise: false
  progress_reward: 1.0
  goal_bonus: 0.0
  end_at_fall: true
  fall_penalty: 1.0
  final_fall_penalty: 12.0
  effort_penalty: 0.025
  exact_share: 0.04
  warm_start: false
  start_from: null
  task: places
  heading_steps: 30
collect:
  num_envs: 256
  steps: 400
  noise: 0.15
encoder:
  steps: 4000
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  latent_size: 64
  waves: 0
  wavelength: 6.0
  head_hidden:
  - 128
  decoder_hidden: []
  mask_probability: 0.3
  window: 32
  temperature: 0.1
  contrastive_weight: 1.0
  forward_weight: 0.5
  inverse_weight: 0.125
  reconstruction_weight: 0.2
  alignment_weight: 0.1
  position_weight: 30.0
graph:
  nodes: 400
  latents: masked
  iterations: 25
  span: 8
  min_count: 1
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
  horizon: 16
  source: paths
imagination:
  cut_into: 1
  forward: true
  inverse: true
  samples: 32
  steps: 6
  min_votes: 3
  cost: 3.0
planner:
  source: graph
  mode: lookahead
  lookahead: 1.75
  threshold: 0.25
  bridge: inverse
  forward_actions: random
  max_subgoals: null
policy:
  steps: 700000
  batch_size: 1024
  learning_rate: 0.0006
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  - 128
  muon_learning_rate: 0.007
  num_envs: 512
  rollout_steps: 16
  epochs: 3
  gamma: 0.98
  gae_lambda: 0.9
  clip: 0.2
  max_grad_norm: 1.0
  noise: 0.16
  final_noise: 0.12
  symmetry: true
  learned_noise: false
  progress_reward: 1.0
  goal_bonus: 1.0
  end_at_fall: true
  fall_penalty: 8.0
  final_fall_penalty: 14.0
  effort_penalty: 0.025
  exact_share: 0.1
  warm_start: true
  state: latent
  subgoal: latent
  goal: latent
  frame: body
  position: true
  contact_forces: false
  readout: false
  gated: false
  imitation: 1.0
  imitation_share: 0.8
  imitation_boost: 6.0
  asymmetric_critic: true
  novelty_bonus: 0.0
  curriculum_share: 0.0
  end_to_end: false
  encoder_learning_rate: 0.0001
  refresh_every: 10
evaluation:
  episodes: 256
trainer:
  log_every_n_steps: 2
  enable_progress_bar: false
