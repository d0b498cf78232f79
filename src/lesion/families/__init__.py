"""From the atlas to sets of experts: families, and the random sets to compare them with."""
