"""The training loop that both stages share, with its checkpoints, logs, validation and data parallelism."""
