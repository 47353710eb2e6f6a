# The shipped PPO policy, unchanged, guided by L3P's landmarks and by distances learned for it.
recipe: gaps
planner: {source: landmarks, cutoff: 25}
l3p: {steps: 200000, reach: 0.5, relabel: 0.7, horizon: 50}
trainer: {limit_val_batches: 0}  # whole episodes would cost more than the training
