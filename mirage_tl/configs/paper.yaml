# The paper's protocol, for a GPU. Alone it is Table 1's best row: `run ROW --recipe paper` gives
# the others. The paper's data is `--data D4RL/antmaze/umaze-v1`; this explores as many steps.
collect: {num_envs: 1000, steps: 1000}
dataset: {thin: false}
encoder:
  steps: 100000
  batch_size: 1024
  learning_rate: 3e-4
  final_learning_rate_ratio: 1
  hidden: [512, 512, 512]
  latent_size: 64
  head_hidden: [256, 256]
  decoder_hidden: [512, 512]
  inverse_weight: 1
  reconstruction_weight: 1
graph: {nodes: 500, latents: full, even: false, span: 1, directed: true, weights: unit}
forward:
  steps: 200000
  batch_size: 256
  learning_rate: 3e-4
  final_learning_rate_ratio: 0.1
  hidden: [256, 256]
inverse:
  steps: 200000
  learning_rate: 3e-4
  final_learning_rate_ratio: 0.1
  hidden: [512, 512, 512]
imagination: {cut_into: 5, forward: false, inverse: false}  # gaps are bridged at plan time
planner: {source: inverse, mode: threshold, max_subgoals: 16, forward_actions: policy}
policy:
  state: raw
  subgoal: latent
  goal: latent
  frame: world
  contact_forces: true
  steps: 100000000
  num_envs: 16384
  batch_size: 8192
  epochs: 10
  hidden: [256, 256]
  learning_rate: 3e-4
  final_learning_rate_ratio: 0
  muon_learning_rate: null
  gamma: 0.99
  gae_lambda: 0.95
  noise: 1
  learned_noise: true
  progress_reward: 0
  fall_penalty: 0
  final_fall_penalty: 0
  effort_penalty: 0
  end_at_fall: false
  exact_share: 1
  warm_start: false
