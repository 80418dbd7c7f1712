"""From a request to its answer: finding the captions, scoring them, and their advantages."""
