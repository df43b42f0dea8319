"""A visitor tree of only CUTLASS's own nodes, in one header that needs nothing of evt's."""
