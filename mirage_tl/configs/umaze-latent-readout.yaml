# The same three inputs, decoded to a state and a subgoal by the encoder's frozen decoder.
recipe: latent-imitation
policy:
  readout: true
  hidden: [128, 128]
  imitation: 0
  steps: 1000000
