"""What everything else stands on: errors, values, files, child processes and the store."""

__version__ = "0.1.0"
