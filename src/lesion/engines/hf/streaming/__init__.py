"""A model whose layers are read from its checkpoint one at a time."""
