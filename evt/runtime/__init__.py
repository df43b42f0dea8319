"""Launches a built kernel on a framework's arrays."""
