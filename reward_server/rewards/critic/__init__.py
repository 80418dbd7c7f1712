"""The rewards that hold a caption against what its references say: `soft_match`, `entailment` and `critic`."""
