"""Photos and sentences to vectors: their encoders, caches and server, and the pools of Ray actors."""
