"""rnnserve."""
