"""Scoring a corpus of predictions against its references, and comparing two."""
