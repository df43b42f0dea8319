"""From a graph of visitor nodes to C++."""
