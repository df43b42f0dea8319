"""Prints a plan: as C++, in words, or as a picture."""
