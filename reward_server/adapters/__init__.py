"""Rewards in the forms that other trainers call. docs/trainers.md is their manual."""
