"""Frozen models that turn photos and sentences into vectors, their caches, and the model server."""
