"""`torch.compile(model, backend="evt")`: Inductor, with products and what follows them fused."""
