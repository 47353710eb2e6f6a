"""The LightningModules: the encoder, the two world models and PPO."""
