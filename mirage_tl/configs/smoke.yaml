# Every stage at a token size, to check an installation. The agent does not learn to walk.
env:
  episode_steps: 200
explorer: {steps: 32768, num_envs: 128, batch_size: 512}
collect: {num_envs: 64, steps: 100}
encoder: {steps: 100}
graph: {nodes: 64}
forward: {steps: 40}
inverse: {steps: 100}
strides: {steps: 40}
feedback: {num_envs: 16, rounds: 2, steps: 50}
policy: {steps: 32768, num_envs: 128, batch_size: 512}
evaluation: {episodes: 16}
