"""Runs a function on stand-in values, and records its graph."""
