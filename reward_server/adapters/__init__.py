"""Reward functions with the signatures that other RL trainers call. docs/trainers.md shows how to use them."""
