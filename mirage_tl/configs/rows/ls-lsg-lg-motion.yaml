# Table 1: LS, LSG, LG, with motion planning.
recipe: tuned
policy: {state: latent, subgoal: latent, goal: latent}
planner: {source: motion}
