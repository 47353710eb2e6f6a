# Table 1: RS, RSG, RG, with motion planning.
recipe: tuned
policy: {state: raw, subgoal: raw, goal: raw}
planner: {source: motion}
