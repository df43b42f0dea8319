"""Whole layers for PyTorch, made of several epilogues."""
