"""The three steps from a graph to a loaded kernel. They know no function, and no array."""
