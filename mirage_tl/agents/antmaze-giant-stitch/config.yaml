seed: 0
method: mirage
data: null
stages:
- trajectories
- encoder
- graph
- imagination
- policy
python_path: []
trainer: {}
env:
  class_path: mirage_tl.envs.benchmark.BenchmarkTask
  episode_steps: auto
  robot: null
  id: antmaze-giant-v0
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
  class_path: mirage_tl.runs.regenerate.Regenerate
  dataset: antmaze-giant-stitch
  transitions: null
  expert: ogbench-giant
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
  class_path: mirage_tl.models.temporal.TemporalEncoder
  steps: 3000
  batch_size: 256
  learning_rate: 0.002
  final_learning_rate_ratio: 0.03
  hidden:
  - 128
  - 128
  - 128
  latent_size: 16
  backbone: null
  window: 8
  saturation: 5.0
  reach: 2.0
  spread_weight: 1.0
  contrastive_weight: 0.0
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
  class_path: mirage_tl.graph.temporal.TemporalGraphBuilder
  nodes: auto
  latents: full
  iterations: 10
  even: auto
  span: 4
  min_count: 2
  directed: false
  weights: distance
  clearance: 12.0
  caution: 2.0
  dead_end: 10.0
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
  horizon: 10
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
  forward: false
  inverse: false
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
  mode: radius
  lookahead: 12.0
  threshold: 0.25
  bridge: none
  forward_actions: random
  max_subgoals: null
  pace: auto
  cutoff: 40.0
  direct: 10.0
  temperature: 1.1
policy:
  class_path: mirage_tl.models.directional.DirectionalPolicy
  steps: 15000
  batch_size: 256
  learning_rate: 0.001
  final_learning_rate_ratio: 0.03
  hidden:
  - 256
  - 256
  - 256
  network: null
  horizon: 12
  gamma: 0.9
  relabel: 0.25
  cloning_steps: 1000
  improvement: 25.0
  max_improvement: 3.0
  posture_reward: 0.25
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
