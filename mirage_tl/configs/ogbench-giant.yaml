# OGBench's ant in its giant maze. The ant seldom falls, and covers twice the ground in a step.
env: {maze: ogbench-giant}
collect: {steps: 200}
policy: {steps: 3000000}
evaluation: {episodes: 64}
