"""What the methods work with: the study's text, the store, gradients and the training loop."""
