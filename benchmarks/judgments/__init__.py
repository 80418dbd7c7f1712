"""How well the rewards agree with people, and the choice of the critic's constants."""
