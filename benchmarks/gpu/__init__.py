"""What `make gpu-bench` checks and times. It downloads nothing, and leaves out whatever needs a missing package."""
