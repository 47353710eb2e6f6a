# An actor that sees z, z_sub and z_goal and nothing else, with no decoding on the way to its action.
recipe: tuned
imagination: {cut_into: 1, inverse: true}
policy: {state: latent, subgoal: latent, goal: latent}
