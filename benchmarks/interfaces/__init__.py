"""Times each way of scoring captions through each interface, beside what a user would take instead."""
