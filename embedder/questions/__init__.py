"""Judges: language models that answer multiple-choice questions, here or on an OpenAI-compatible server."""
