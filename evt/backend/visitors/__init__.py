"""From a graph's nodes to the C++ types of a visitor tree, for every family."""
