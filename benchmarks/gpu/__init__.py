"""The checks and timings that `make gpu-bench` runs. `__main__` describes them."""
