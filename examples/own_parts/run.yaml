# In a copy of this folder: mirage-tl run run.yaml --out puck && mirage-tl eval puck --trust
env:
  robot: {class_path: parts.Puck}
  episode_steps: 300
encoder: {class_path: parts.TripletEncoder, steps: 500, latent_size: 8, window: 8}
policy:
  network: {class_path: parts.ResidualNetwork, width: 32}
  steps: 60000
  num_envs: 128
  batch_size: 512
explorer: {steps: 30000, num_envs: 128, batch_size: 512}
collect: {num_envs: 128, steps: 200}
graph: {nodes: 150}
imagination: {forward: false, inverse: false}
evaluation: {episodes: 32}
