"""Tells when a trace no longer says what its function does."""
