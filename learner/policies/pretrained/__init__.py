"""A transformers image-to-text model, as an image encoder and a captioner like the others."""
