"""What every replaceable part shares: its settings, its inputs, and being named by its class."""
