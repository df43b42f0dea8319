"""From a traced graph to a graph of visitor nodes."""
