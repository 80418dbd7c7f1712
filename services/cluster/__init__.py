"""Running on a Ray cluster: its nodes and secrets, joining it, and the pools and learners on it."""
