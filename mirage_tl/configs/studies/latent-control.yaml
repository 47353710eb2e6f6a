title: Control from z, z_sub and z_goal alone
seeds: [0]
runs:
  Imitation, then PPO (latent-imitation): {config: umaze-latent}
  Frozen read-out (umaze-latent-readout): {config: umaze-latent-readout}
  PPO alone: {config: latent-ppo}
  PPO, end to end: {config: latent-ppo, overrides: [policy.end_to_end=true]}
  PPO, random network distillation: {config: latent-ppo, overrides: [policy.novelty_bonus=0.01]}
  PPO, goal curriculum: {config: latent-ppo, overrides: [policy.curriculum_share=0.7]}
  PPO, asymmetric critic: {config: latent-ppo, overrides: [policy.asymmetric_critic=true]}
  Imitation, gated layers:
    config: latent-imitation
    overrides: [policy.gated=true, "policy.hidden=[128,128]", evaluation.episodes=128]
  Imitation, the default encoder:
    config: latent-imitation
    overrides:
      - "encoder={steps: 2000, latent_size: 32, decoder_hidden: [128]}"
      - "encoder={reconstruction_weight: 0.05, position_weight: 0}"
      - evaluation.episodes=128
