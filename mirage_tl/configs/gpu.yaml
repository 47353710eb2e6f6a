# The default recipe, with the worlds and steps that suit one GPU.
explorer: {steps: 4000000, num_envs: 4096, batch_size: 8192}
collect: {num_envs: 1024}
policy: {steps: 80000000, num_envs: 8192, batch_size: 16384}
