"""Where exported programs run."""
