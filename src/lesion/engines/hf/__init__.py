"""The transformers engine: the model's own layers, with faster parts plugged in."""
