"""Frozen models: photos and sentences to vectors, their caches, and the model server."""
