"""Computes caption metrics, rewards and advantages, in this process, in a pool of Ray actors, or over HTTP."""
