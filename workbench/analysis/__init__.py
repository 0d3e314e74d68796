"""Questions about scores: plain data in, plain data out."""
