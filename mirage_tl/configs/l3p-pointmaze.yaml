# L3P on PointMaze_UMaze-v3, scored from one end to the other.
method: l3p
env: {robot: point, episode_steps: 500}
l3p: {steps: 400000, hidden: [128, 128, 128]}
evaluation: {apart: 1.0}
