"""Maze layouts, robots, the physics back ends and the batched environment."""
