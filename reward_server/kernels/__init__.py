"""Compiling kernels, and the flat arrays of words and n-grams that they read."""
