"""Images to vectors: decoding photos, backbones and the feature cache."""
