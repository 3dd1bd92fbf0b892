"""The work of the `predict` command."""
