"""Decides everything about a kernel that its graph leaves open."""
