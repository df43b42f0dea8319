"""What a traced function can call: evt's, NumPy's and PyTorch's operations."""
