"""Code that the other packages share: messages, errors, file readers, tokenizers and actor pools. It needs no torch."""
