"""How a check ends, unless it passes."""


class Failed(Exception):
    """Its arguments are what was measured, and what is probably wrong."""


class Skipped(Exception):
    """Its argument is the reason."""
