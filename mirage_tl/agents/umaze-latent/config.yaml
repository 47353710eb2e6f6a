seed: 3
method: mirage
data: null
stages:
- explorer
- trajectories
- encoder
- distance
- graph
- forward
- inverse
- strides
- imagination
- l3p
- policy
- feedback
python_path: []
trainer:
  log_every_n_steps: 2
env:
  class_path: mirage_tl.maze.task.MazeTask
  episode_steps: 1000
  maze: umaze
  robot: auto
  wall_thickness: auto
  backend: null
  max_contacts: 48
  max_constraints: 160
view:
  class_path: mirage_tl.transforms.view.View
  size: 0
  noise: 0.3
  nuisance: 1.0
explorer:
  class_path: mirage_tl.models.ppo.Explorer
  steps: 0
  batch_size: 1024
  learning_rate: 0.0006
  final_learning_rate_ratio: 0.05
  hidden:
  - 128
  - 128
  muon_learning_rate: 0.007
  network: null
  num_envs: auto
  rollout_steps: auto
  epochs: 3
  gamma: 0.98
  gae_lambda: 0.9
  clip: 0.2
  max_grad_norm: 1.0
  noise: 0.26
  final_noise: 0.14
  symmetry: true
  learned_noise: false
  progress_reward: auto
  goal_bonus: 0.0
  end_at_fall: true
  fall_penalty: 1.0
  final_fall_penalty: 12.0
  effort_penalty: 0.025
  exact_share: 0.04
  start_from: umaze
  warm_start: false
  task: places
  heading_steps: 30
collect:
  class_path: mirage_tl.runs.trajectories.Collect
  num_envs: auto
  steps: auto
  noise: 0.15
dataset:
  class_path: mirage_tl.runs.trajectories.Dataset
  position: null
  thin: true
damage:
  class_path: mirage_tl.maze.damage.Damage
  kind: none
  bands: 3
  width: 2.0
  share: 0.9
encoder:
  class_path: mirage_tl.models.encoder.Encoder
  steps: 4000
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  latent_size: 64
  backbone: null
  window: 32
  waves: 0
  wavelength: auto
  head_hidden:
  - 128
  decoder_hidden: []
  mask_probability: 0.3
  temperature: 0.1
  contrastive_weight: 1.0
  forward_weight: auto
  inverse_weight: auto
  reconstruction_weight: 0.2
  alignment_weight: 0.1
  position_weight: 30.0
distance:
  class_path: mirage_tl.models.distance.GoalDistance
  steps: 1500
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 64
  - 64
  latent_size: 8
  backbone: null
  window: 8
  saturation: 5.0
  reach: 40.0
  spread_weight: 1.0
  contrastive_weight: 0.0
  when: never
metric: auto
graph:
  class_path: mirage_tl.maze.clearance.ClearanceGraphBuilder
  nodes: auto
  latents: masked
  iterations: 25
  even: auto
  span: 8
  min_count: 1
  directed: false
  weights: distance
  clearance: auto
  exposure_cost: 6.0
forward:
  class_path: mirage_tl.models.forward.ForwardModel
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
  class_path: mirage_tl.models.inverse.InverseModel
  steps: 1000
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  horizon: 16
  source: paths
strides:
  class_path: mirage_tl.maze.multistep.MultiStepModel
  steps: auto
  batch_size: 1024
  learning_rate: 0.01
  final_learning_rate_ratio: 0.03
  hidden:
  - 32
  - 32
  members: 5
  length: auto
imagination:
  class_path: mirage_tl.runs.planning.Imagination
  cut_into: 1
  forward: auto
  inverse: true
  samples: 32
  steps: 6
  min_votes: 3
  cost: 3.0
  edits: []
bridging:
  class_path: mirage_tl.maze.bridges.Bridger
  method: checked
  max_length: auto
  detour: 2.0
  max_doubt: 0.5
  budget: null
  space: latent
  neighbours: 32
  radius: 1.0
  planted: []
planner:
  class_path: mirage_tl.runs.planning.Planning
  source: auto
  mode: auto
  lookahead: auto
  threshold: 0.25
  bridge: inverse
  forward_actions: random
  max_subgoals: null
  pace: auto
  cutoff: 40.0
  direct: 10.0
  temperature: 1.1
policy:
  class_path: mirage_tl.models.ppo.PPO
  steps: 3500000
  batch_size: 1024
  learning_rate: 0.0006
  final_learning_rate_ratio: 0.03
  hidden:
  - 192
  - 192
  - 192
  muon_learning_rate: 0.007
  network: null
  num_envs: 512
  rollout_steps: auto
  epochs: 3
  gamma: 0.98
  gae_lambda: 0.9
  clip: 0.2
  max_grad_norm: 1.0
  noise: 0.16
  final_noise: 0.12
  symmetry: true
  learned_noise: false
  progress_reward: auto
  goal_bonus: 1.0
  end_at_fall: true
  fall_penalty: 8.0
  final_fall_penalty: 12.0
  effort_penalty: 0.025
  exact_share: 0.1
  state: latent
  subgoal: latent
  goal: latent
  frame: auto
  position: true
  contact_forces: false
  gated: false
  warm_start: true
  readout: false
  asymmetric_critic: true
  imitation: 1.0
  imitation_share: 0.8
  imitation_boost: 6.0
  novelty_bonus: 0.0
  curriculum_share: 0.0
  end_to_end: false
  encoder_learning_rate: 0.0001
  refresh_every: 10
  extensions: []
l3p:
  class_path: mirage_tl.models.l3p.L3P
  steps: 250000
  batch_size: 256
  learning_rate: 0.001
  final_learning_rate_ratio: 0.1
  hidden:
  - 128
  - 128
  latent_learning_rate: 0.001
  num_envs: auto
  episode_steps: 200
  steps_per_update: 32.0
  graph_every: 3
  buffer: 1000000
  keep_still: 1.0
  frame: body
  waves: 24
  wavelength: auto
  gamma: 0.98
  reach: auto
  must_stay: auto
  value_bound: 80.0
  action_penalty: 0.5
  target_rate: 0.03
  max_grad_norm: null
  relabel: 0.85
  horizon: 80
  random_steps: auto
  noise: auto
  random_share: auto
  warm_up: 0.3
  planned_share: 0.5
  latent_size: 16
  latent_hidden:
  - 64
  - 64
  landmarks: 50
  extras: 30
  mixture_batch: 256
feedback:
  class_path: mirage_tl.runs.planning.Feedback
  when: bridged
  patience: 40
  num_envs: auto
  rounds: 4
  steps: 200
evaluation:
  class_path: mirage_tl.evaluation.score.Evaluation
  episodes: 256
  apart: null
