# L3P on PointMaze_Large-v3. Scored routes are far longer than a training episode.
method: l3p
env: {robot: point, maze: large, episode_steps: 800}
l3p: {steps: 1000000, landmarks: 100}
evaluation: {apart: 0.75}
