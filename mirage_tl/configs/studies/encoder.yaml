title: What the encoder is worth
overrides: [evaluation.episodes=64]
runs:
  Thin walls, learned: {config: thin-walls}
  Thin walls, plain xy: {config: thin-walls, overrides: [graph.latents=none]}
  Thin walls, untrained: {config: thin-walls, overrides: [encoder.steps=0]}
  Noisy goals, learned: {config: noisy-goals}
  Noisy goals, plain features: {config: noisy-goals, overrides: [graph.latents=none]}
  Noisy goals, untrained: {config: noisy-goals, overrides: [encoder.steps=0]}
  Half the nuisance, learned:
    config: noisy-goals
    overrides: [view.nuisance=1, encoder.steps=2000]
  Half the nuisance, plain features:
    config: noisy-goals
    overrides: [view.nuisance=1, encoder.steps=2000, graph.latents=none]
  U maze, learned: {config: controls}
  U maze, plain xy: {config: controls, overrides: [graph.latents=none]}
  U maze, untrained: {config: controls, overrides: [encoder.steps=0]}
