"""Metrics and statistics, over anything that gives logits."""
