# The row that Table 1 leaves out: RS, LSG, LG, with forward imagination.
recipe: tuned
policy: {state: raw, subgoal: latent, goal: latent}
planner: {source: forward}
