"""Reference sets: their form in memory, their stored format, and the disk and Redis stores that keep them."""
