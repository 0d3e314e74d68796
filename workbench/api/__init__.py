"""The objects and functions that users hold, which join figures to their display."""
