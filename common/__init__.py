"""What the other packages agree on: messages, errors, caption files, tokens and Ray's pools. No torch."""
