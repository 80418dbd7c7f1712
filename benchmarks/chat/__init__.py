"""Benchmarks of training a chat model on long captions: its memory, its sampling and its whole RL step."""
