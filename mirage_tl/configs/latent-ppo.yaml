# The actor of latent-imitation, with no teacher: PPO alone on the dense reward. Remedies go on top.
recipe: latent-imitation
policy:
  steps: 1000000
  imitation: 0
  asymmetric_critic: false
  noise: 0.26
  final_noise: 0.16
  fall_penalty: 1
  final_fall_penalty: 6
evaluation: {episodes: 128}
