title: The default recipe without each of its departures
seeds: [0]
# No warm start: the explorer has learned with every departure, and would pass them on.
overrides: [policy.steps=1000000, policy.warm_start=false, evaluation.episodes=128]
runs:
  All of them: {config: umaze}
  No training integrator: {config: umaze, overrides: [policy.exact_share=1]}
  No progress reward:  # the effort's cost goes too: alone, it would pay the ant to stand still
    config: umaze
    overrides: [policy.progress_reward=0, policy.effort_penalty=0]
  No symmetry: {config: umaze, overrides: [policy.symmetry=false]}
  No body frame: {config: umaze, overrides: [policy.frame=compass]}
  No masked clustering: {config: umaze, overrides: [graph.latents=full]}
  No look-ahead: {config: umaze, overrides: [planner.mode=threshold]}
