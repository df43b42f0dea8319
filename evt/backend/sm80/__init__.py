"""Kernels for Ampere and Ada, which need no TMA."""
