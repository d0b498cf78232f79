"""Models with a planted answer."""
