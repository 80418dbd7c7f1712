"""Runs capcritic on a Ray cluster: starts and joins nodes, manages secrets, and starts actor pools and learners."""
