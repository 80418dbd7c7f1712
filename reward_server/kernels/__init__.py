"""Flat arrays of words and n-grams, and the compiled kernels that build them for the n-gram rewards."""
