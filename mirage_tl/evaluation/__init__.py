"""Scoring an agent, and pictures of what it did."""
