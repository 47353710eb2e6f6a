"""Trajectories, how they are collected, and how they reach Lightning."""
