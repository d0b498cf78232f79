"""Given items and conditions, return scores, text or routing."""
