# The default recipe, with the environments and steps that suit one GPU. Python's time for a step or an
# update is the same at any size, so both are large.
explorer: {steps: 4000000, num_envs: 4096, batch_size: 8192}
collect: {num_envs: 1024}
policy: {steps: 250000000, num_envs: 65536, batch_size: 131072, epochs: 2}
