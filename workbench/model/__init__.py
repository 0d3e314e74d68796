"""Checkpoints, what is found in them, and running them in transformers."""
