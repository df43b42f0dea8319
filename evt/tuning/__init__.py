"""Which of a graph's kernels to build and run: by the cache, by spills, or by timing."""
