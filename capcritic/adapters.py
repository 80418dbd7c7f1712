"""Caption rewards for TRL, verl and OpenRLHF. docs/trainers.md is their manual."""

from capcritic.reward_server.adapters.openrlhf import OpenRlhfReward
from capcritic.reward_server.adapters.trl import TrlReward
from capcritic.reward_server.adapters.verl import compute_score, compute_score_batch

__all__ = ["OpenRlhfReward", "TrlReward", "compute_score", "compute_score_batch"]
