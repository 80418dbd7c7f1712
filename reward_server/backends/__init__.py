"""The back ends that answer a scoring request: this process, a pool of Ray actors, or a reward service."""
