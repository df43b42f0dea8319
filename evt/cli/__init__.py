"""The `evt` command."""
