"""evt under PyTorch: its autograd, its tracers and its tensors."""
