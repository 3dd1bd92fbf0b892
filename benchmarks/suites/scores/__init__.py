"""How well the examples learn."""
