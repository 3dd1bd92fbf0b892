"""How a check ends, unless it passes."""


class Failed(Exception):
    """Its arguments are what was measured, and what is probably wrong."""


class Skipped(Exception):
    """Its argument is the reason."""


class StopTraining(BaseException):
    """A check raises it from a callback, to end its run at once and without saving."""
