"""The work of the `play` command."""
