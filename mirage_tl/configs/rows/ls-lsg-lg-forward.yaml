# Table 1: LS, LSG, LG, with forward imagination.
recipe: tuned
policy: {state: latent, subgoal: latent, goal: latent}
planner: {source: forward}
