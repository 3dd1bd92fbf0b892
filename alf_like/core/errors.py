"""The errors that reach a user as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """Bad flags, configuration or input. Commands exit with 2.

    `parameter` names the gin parameter at fault, as `Configurable.parameter`, so that the
    message can be given the file and line of its binding.
    """

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.parameter = parameter


class TrainingError(RuntimeError):
    """A run failed for a reason that the message explains. Commands exit with 1."""


def _suggest(name: str, candidates: Iterable[str]) -> str:
    """` Did you mean 'x'?` for the nearest candidate, or nothing if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(candidates)}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
