"""From a recipe to a quantized model, and from that to a folder."""
