"""Rollouts: sampled captions with all that an RL loss needs.

`sampler` draws the captions, `scoring` sends them to the rewards, and `credit` turns the answer into an advantage for
each token. The result is a `rollout.Rollout`. Nothing here knows which loss it is for.
"""
