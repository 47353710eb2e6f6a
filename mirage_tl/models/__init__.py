"""The LightningModules: encoders, world models and policies."""
