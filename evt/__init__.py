"""A compiler from Python functions to fused CUTLASS GEMM epilogues."""
