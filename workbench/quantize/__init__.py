"""From a recipe to a quantized model: `builder.py` has the steps in order, and `saved.py` keeps what they gave."""
