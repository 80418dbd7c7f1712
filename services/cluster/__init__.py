"""Running on a Ray cluster: starting and joining nodes, managing secrets, and starting actor pools and learners."""
