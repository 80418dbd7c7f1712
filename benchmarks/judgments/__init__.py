"""Measures how well the rewards agree with human judgments, and tunes the constants of the critic reward."""
