"""Checkpoints, their architecture, and the one decoder that runs them."""
