"""The loop that both stages share, with its checkpoints, logs and team of learners."""
