"""Recipes and their stages, the run folder, stored formats, several ranks and sweeps."""
