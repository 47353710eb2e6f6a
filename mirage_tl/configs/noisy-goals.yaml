# Goals and positions reach the planner only as 64 nonlinear, noisy features.
recipe: controls
view: {size: 64, nuisance: 2}
encoder:
  steps: 4000
  learning_rate: 5e-3
  window: 4
  mask_probability: 1
  forward_weight: 0
  inverse_weight: 0
  reconstruction_weight: 0
graph: {span: 2, min_count: 3}
