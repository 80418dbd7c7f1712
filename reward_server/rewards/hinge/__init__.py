"""SC-RANK's hinge-ranking reward. docs/sc-rank.md gives the formula, and our reading of it."""
