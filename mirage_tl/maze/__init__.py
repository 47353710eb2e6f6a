"""All that is planar: mazes, their robots, clearance, bridges, damage and pictures."""
