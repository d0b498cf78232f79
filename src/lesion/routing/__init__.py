"""Find a model's routers; mask, inject and record; refuse what cannot be exact."""
