"""A checkpoint's tensors: where they lie, how they unpack, and what each is for."""
