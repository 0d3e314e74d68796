"""Formats, methods and presets as frozen, validated values."""
