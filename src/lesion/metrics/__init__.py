"""Turn an item into a request, and the answer into a number."""
