"""`Epilogue` and `Kernel`, which tie the compiler's layers together."""
