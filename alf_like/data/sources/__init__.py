"""The built-in sources of supervised data."""
