# Table 1: LS, LSG, LG, with inverse imagination.
recipe: tuned
policy: {state: latent, subgoal: latent, goal: latent}
planner: {source: inverse}
