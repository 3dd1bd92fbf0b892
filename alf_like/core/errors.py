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


def _missing_extra(
    what: str, extra: str, parameter: str | None = None, otherwise: str = ""
) -> ConfigError:
    """It installs from the folder, since on a package index the name may be a stranger's."""
    return ConfigError(
        f"{what} needs the '{extra}' extra{otherwise and f' ({otherwise})'}. In alf_like's folder, "
        f'run: pip install ".[{extra}]"',
        parameter,
    )


def _cause(error: BaseException) -> str:
    """Our own errors explain themselves, and another needs its type."""
    message = str(error) if isinstance(error, ConfigError | TrainingError) else ""
    return message or f"{type(error).__name__}: {error}"


def _suggest(name: str, candidates: Iterable[str]) -> str:
    """` Did you mean 'x'?` for the nearest candidate, or nothing if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(candidates)}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
