"""From float weights to codes, and from codes to runnable stages."""
