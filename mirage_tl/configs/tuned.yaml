# Our recipe for the rows of the paper's table, in 2.8M steps. A row's preset adds its four axes.

# Most of the budget goes to the explorer, which then teaches the policy.
explorer:
  steps: 2000000
  task: places
  heading_steps: 30
  muon_learning_rate: 7e-3
  final_learning_rate_ratio: 0.05
  noise: 0.26
  final_noise: 0.14
  final_fall_penalty: 12
  exact_share: 0.04
# The state is linear in the latent, so the difference of two latents holds a direction.
encoder:
  steps: 4000
  latent_size: 64
  decoder_hidden: []
  reconstruction_weight: 0.2
  position_weight: 30
inverse: {horizon: 16}
# The paper's cut graph. The forward model adds edges to it; the inverse model works at plan time.
imagination: {cut_into: 5, inverse: false}
policy:
  steps: 700000
  num_envs: 512
  batch_size: 1024
  position: true
  hidden: [128, 128, 128]
  asymmetric_critic: true
  imitation: 1.0
  imitation_share: 0.8
  noise: 0.16
  final_noise: 0.12
  fall_penalty: 8
  exact_share: 0.1
trainer: {log_every_n_steps: 2}
