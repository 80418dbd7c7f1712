"""Starting the reward service."""
