"""Reference sets as they are stored: their format, the disk and Redis, and making one ready to score with."""
