seed: 0
method: mirage
data: null
stages:
- trajectories
- events
- graph
- forward
- inverse
- imagination
- policy
python_path: []
trainer: {}
env:
  class_path: mirage_tl.envs.benchmark.BenchmarkTask
  episode_steps: auto
  robot: null
  id: puzzle-4x6-v0
view:
  class_path: mirage_tl.transforms.view.View
  size: 0
  noise: 0.3
  nuisance: 1.0
explorer:
  class_path: mirage_tl.models.ppo.Explorer
  steps: 600000
  batch_size: 1024
  learning_rate: 0.0006
  final_learning_rate_ratio: 1.0
  hidden:
  - 128
  - 128
  muon_learning_rate: 0.006
  network: null
  num_envs: auto
  rollout_steps: auto
  epochs: 3
  gamma: 0.98
  gae_lambda: 0.9
  clip: 0.2
  max_grad_norm: 1.0
  noise: 0.28
  final_noise: 0.24
  symmetry: true
  learned_noise: false
  progress_reward: auto
  goal_bonus: 0.0
  end_at_fall: true
  fall_penalty: 1.0
  final_fall_penalty: 1.0
  effort_penalty: 0.025
  exact_share: 0.0
  start_from: null
  warm_start: false
  task: headings
  heading_steps: 50
collect:
  class_path: mirage_tl.runs.regenerate.RegeneratePlay
  dataset: puzzle-4x6-play
  transitions: 60000
dataset:
  class_path: mirage_tl.runs.trajectories.Dataset
  position: []
  thin: true
damage:
  class_path: mirage_tl.maze.damage.Damage
  kind: none
  bands: 3
  width: 2.0
  share: 0.9
encoder:
  class_path: mirage_tl.models.encoder.Encoder
  steps: 2000
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  latent_size: 32
  backbone: null
  window: 32
  waves: 0
  wavelength: auto
  head_hidden:
  - 128
  decoder_hidden:
  - 128
  mask_probability: 0.3
  temperature: 0.1
  contrastive_weight: 1.0
  forward_weight: auto
  inverse_weight: auto
  reconstruction_weight: 0.05
  alignment_weight: 0.1
  position_weight: 0.0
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
  class_path: mirage_tl.events.graph.EventGraph
forward:
  class_path: mirage_tl.events.forward.EventForwardModel
  steps: 1500
  batch_size: 256
  learning_rate: 0.005
  final_learning_rate_ratio: 0.03
  hidden:
  - 64
  - 64
  members: 3
  weight_decay: 0.05
  significance: 4.0
inverse:
  class_path: mirage_tl.events.inverse.EventInverseModel
  steps: 600
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 64
  - 64
  horizon: 4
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
  class_path: mirage_tl.events.stages.EventImagination
  plans: 4
  nodes: 65536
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
  class_path: mirage_tl.events.stages.EventPlanning
  source: imagined
  nodes: 2097152
  proposals: 5
  settle: 6
policy:
  class_path: mirage_tl.events.policy.EventPolicy
  steps: 20000
  batch_size: 512
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 256
  - 256
  - 256
  - 256
  network: null
  chunk: 8
  run: 4
  flow_steps: 6
  temperature: 0.5
  follow_through: 12
  mixed_precision: auto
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
  when: never
  patience: 40
  num_envs: auto
  rounds: 4
  steps: 200
evaluation:
  class_path: mirage_tl.evaluation.score.Evaluation
  episodes: 250
  apart: null
events:
  class_path: mirage_tl.events.discovery.EventDiscovery
  pause: 4
  places: 16
