"""Text models: sentence, word and token embeddings from transformers encoders or InferSent, and NLI classifiers."""
