title: Bridging three bands that are cut out of the data
table: graph
seeds: [1, 2, 3]
overrides: [damage.kind=bands, evaluation.episodes=32]
conditions:
  U, 2 m: []
  U, 6 m: [damage.width=6]
  Medium, 2 m: [env.maze=medium, graph.nodes=1000, collect.num_envs=512]
  Medium, 6 m: [env.maze=medium, graph.nodes=1000, collect.num_envs=512, damage.width=6]
runs:
  checked: {config: gaps, overrides: [feedback.when=never, evaluation.episodes=96]}
  checked + feedback: {config: gaps, overrides: [evaluation.episodes=96]}
  no bridging: {config: controls}
  paper: {config: gaps, overrides: [bridging.method=paper]}
  paper + feedback: {config: gaps, overrides: [bridging.method=paper, feedback.when=always]}
  random: {config: gaps, overrides: [bridging.method=random, feedback.when=never]}
  random + feedback: {config: gaps, overrides: [bridging.method=random]}
  nearest latents: {config: gaps, overrides: [bridging.method=nearest, feedback.when=never]}
  nearest latents + feedback: {config: gaps, overrides: [bridging.method=nearest]}
  64 nearest latents:
    config: gaps
    overrides: [bridging.method=knn, bridging.neighbours=64, feedback.when=never]
  64 nearest latents + feedback:
    config: gaps
    overrides: [bridging.method=knn, bridging.neighbours=64]
  within 7 m:
    config: gaps
    overrides: [bridging.method=radius, bridging.space=position, bridging.radius=7, feedback.when=never]
  within 7 m + feedback:
    config: gaps
    overrides: [bridging.method=radius, bridging.space=position, bridging.radius=7]
