"""Captioners, decoding, and the cross-entropy and REINFORCE stages that train them."""
