"""A model's layers at each stage: in float, prepared and converted."""
