"""Tasks, robots, the physics back ends and batched goal environments."""
