# Table 1's best row: RS, LSG, LG, with inverse imagination.
recipe: tuned
policy: {state: raw, subgoal: latent, goal: latent}
planner: {source: inverse}
