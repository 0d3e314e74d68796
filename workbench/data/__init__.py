"""Text sources, cut into windows of tokens."""
