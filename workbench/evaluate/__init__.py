"""Scores, tasks and text from any stage of a quantized model."""
