# L3P on the ant with gear 30, scored from one end of the U maze to the other.
method: l3p
env: {robot: ogbench-ant, episode_steps: 500}
l3p:
  steps: 800000
  num_envs: 32
  steps_per_update: 16
  reach: 0.5
  horizon: 100
  action_penalty: 0.2
  max_grad_norm: 15
planner: {cutoff: 20}
evaluation: {apart: 1.0}
