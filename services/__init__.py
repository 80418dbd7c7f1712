"""What is run: the command line, the training pipeline, local Ray and the recipes."""
