"""Reward functions for TRL, ms-swift, verl, EasyR1 and OpenRLHF. docs/trainers.md shows how to use them."""

from capcritic.reward_server.adapters.openrlhf import OpenRlhfReward
from capcritic.reward_server.adapters.swift import SwiftReward
from capcritic.reward_server.adapters.trl import TrlReward
from capcritic.reward_server.adapters.verl import compute_score, compute_score_batch

__all__ = ["OpenRlhfReward", "SwiftReward", "TrlReward", "compute_score", "compute_score_batch"]
