"""Rewards and advantages, computed in this process or by a pool of Ray actors."""
