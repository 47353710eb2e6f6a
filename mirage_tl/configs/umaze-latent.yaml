# An actor that sees only latents. The shipped `umaze` policy teaches it, and PPO then goes on alone.
recipe: latent-imitation
explorer: {start_from: umaze, steps: 0}
policy: {steps: 3500000, hidden: [192, 192, 192], final_fall_penalty: 12}
