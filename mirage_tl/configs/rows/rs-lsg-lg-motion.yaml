# Table 1: RS, LSG, LG, with motion planning.
recipe: tuned
policy: {state: raw, subgoal: latent, goal: latent}
planner: {source: motion}
