"""Sentences to vectors: transformers' encoders and InferSent."""
