# Table 1: RS, RG, with no planner.
recipe: tuned
policy: {state: raw, subgoal: none, goal: raw}
planner: {source: none}
