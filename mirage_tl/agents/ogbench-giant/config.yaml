seed: 0
data: null
env:
  maze: ogbench-giant
  wall_thickness: 4.0
  robot: ogbench-ant
  episode_steps: 1000
  backend: null
  max_contacts: 48
  max_constraints: 160
view:
  size: 0
  noise: 0.3
  nuisance: 1.0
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
  symmetry: true
  learned_noise: false
  progress_reward: 1.0
  goal_bonus: 0.0
  end_at_fall: true
  fall_penalty: 1.0
  final_fall_penalty: 1.0
  effort_penalty: 0.025
  exact_share: 0.0
  warm_start: false
  start_from: null
  task: headings
  heading_steps: 50
collect:
  num_envs: 1720
  steps: 200
  noise: 0.15
damage:
  kind: none
  bands: 3
  width: 2.0
  share: 0.9
encoder:
  steps: 2000
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  latent_size: 32
  waves: 0
  wavelength: 6.0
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
  position_weight: 0.0
graph:
  nodes: 2150
  latents: masked
  iterations: 25
  even: false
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
  horizon: 10
  source: paths
strides:
  steps: 1978
  batch_size: 1024
  learning_rate: 0.01
  final_learning_rate_ratio: 0.03
  hidden:
  - 32
  - 32
  members: 5
  length: 0.6
imagination:
  cut_into: 1
  forward: true
  inverse: true
  samples: 32
  steps: 6
  min_votes: 3
  cost: 3.0
bridging:
  method: checked
  max_length: 10.0
  detour: 2.0
  max_doubt: 0.5
  budget: null
  space: latent
  neighbours: 32
  radius: 1.0
  planted: []
planner:
  source: graph
  mode: lookahead
  lookahead: 1.75
  threshold: 0.25
  bridge: inverse
  forward_actions: random
  max_subgoals: null
policy:
  steps: 3000000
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
  symmetry: true
  learned_noise: false
  progress_reward: 1.0
  goal_bonus: 1.0
  end_at_fall: true
  fall_penalty: 2.0
  final_fall_penalty: 14.0
  effort_penalty: 0.025
  exact_share: 0.06
  warm_start: true
  offline: false
  iql:
    steps: 10000
    batch_size: 512
    learning_rate: 0.002
    horizon: 12
    gamma: 0.9
    expectile: 0.7
    temperature: 1.0
  state: raw
  subgoal: raw
  goal: none
  frame: body
  position: false
  contact_forces: false
  readout: false
  gated: false
  imitation: 0.0
  imitation_share: 1.0
  imitation_boost: 6.0
  asymmetric_critic: false
  novelty_bonus: 0.0
  curriculum_share: 0.0
  end_to_end: false
  encoder_learning_rate: 0.0001
  refresh_every: 10
feedback:
  when: bridged
  patience: 40
  num_envs: 96
  rounds: 4
  steps: 200
evaluation:
  episodes: 64
trainer:
  enable_progress_bar: false
