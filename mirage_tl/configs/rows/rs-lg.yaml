# Table 1: RS, LG, with no planner.
recipe: tuned
policy: {state: raw, subgoal: none, goal: latent}
planner: {source: none}
