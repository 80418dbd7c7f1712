"""METEOR and SPICE, which run pycocoevalcap's own jars."""
