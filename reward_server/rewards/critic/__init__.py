"""The rewards that compare a caption with what its references say: `soft_match`, `entailment` and `critic`."""
