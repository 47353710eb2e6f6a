# L3P on Gymnasium-Robotics' pick-and-place, whose own success is `ended_at_goal`.
method: l3p
env:
  robot: {gymnasium: "gymnasium_robotics:FetchPickAndPlace-v4", goal_radius: 0.05, cell_size: 0.2}
l3p:
  steps: 2000000
  episode_steps: 50
  hidden: [256, 256, 256]
  waves: 0
  keep_still: 0.2
  reach: 0.05
  relabel: 0.8
  horizon: 50
  value_bound: 50
  action_penalty: 1.0
  random_share: 0.3
  random_steps: 5000
  steps_per_update: 16
  landmarks: 80
  extras: 20
  mixture_batch: 150
planner: {cutoff: 15}
evaluation: {apart: 0.0, episodes: 100}
