# Table 1: LS, LG, with no planner.
recipe: tuned
policy: {state: latent, subgoal: none, goal: latent}
planner: {source: none}
