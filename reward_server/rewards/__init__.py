"""The rewards, each in one file or folder. `base.py` says what a reward is, and `registry.py` names them."""
