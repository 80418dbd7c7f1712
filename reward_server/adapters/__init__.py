"""Rewards in the forms that TRL, verl and OpenRLHF call. docs/trainers.md is their manual."""
