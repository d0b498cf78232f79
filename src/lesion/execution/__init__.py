"""Getting work done: the engine, the ranks, the sweep, and its scores read back."""
