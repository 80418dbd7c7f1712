"""Measures how often `fact_check` is right, whether it can be tricked, and how fast its judges are."""
