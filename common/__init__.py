"""What the other packages agree on: messages, errors, caption files and tokens. No torch, no Ray."""
