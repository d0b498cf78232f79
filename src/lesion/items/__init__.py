"""The items of a study: drawn from its sources, and kept apart by role."""
