"""Turns a scoring request into its answer: extracts the captions, scores them, and computes their advantages."""
