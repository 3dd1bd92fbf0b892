"""`alf_like.probes`: tests an algorithm on tiny tasks with known answers.

In a pytest suite of your own:

    @pytest.mark.parametrize("check", alf_like.probes.CHECKS)
    def test_my_algorithm(check):
        alf_like.probes.assert_passes(check, "my_algorithm.gin")
"""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from alf_like._config.reader import read_configuration
from alf_like.core.errors import ConfigError, TrainingError, _suggest
from alf_like.workflow._probe import known_answers, mechanics
from alf_like.workflow._probe.subject import Subject
from alf_like.workflow._probe.verdicts import Failed, Skipped
from alf_like.workflow.training import _as_lists

__all__ = ["CHECKS", "Result", "assert_passes", "run"]

_Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
_CHECKS: dict[str, Callable[[Subject], str]] = {
    **{task: functools.partial(known_answers.check, task=task) for task in known_answers.ANSWERS},
    "compiled": mechanics.compiled,
    "resume": mechanics.resume,
}
CHECKS = tuple(_CHECKS)


@dataclasses.dataclass(frozen=True)
class Result:
    """`detail` is what was measured, or why it was not. `advice` says what is probably wrong."""

    check: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str
    advice: str = ""
    seconds: float = 0.0

    def __str__(self) -> str:
        outcome = "FAILED" if self.outcome == "failed" else self.outcome
        line = f"{self.check:12} {outcome:8}{self.seconds:5.1f} s  {self.detail}"
        return f"{line}\n    {self.advice}" if self.advice else line


def run(
    gin_file: _Files = None, gin_params: str | Sequence[str] = (), checks: Sequence[str] = CHECKS
) -> list[Result]:
    """The results of the `probe` command. Raises `ConfigError` if the algorithm cannot be built."""
    return list(_results(gin_file, gin_params, checks))


def assert_passes(
    check: str,
    gin_file: _Files = None,
    gin_params: str | Sequence[str] = (),
    allow_skip: bool = True,
) -> None:
    """Raise `AssertionError` if one of `CHECKS` fails or, without `allow_skip`, does not apply."""
    (result,) = run(gin_file, gin_params, [check])
    if result.outcome != "passed" and not (allow_skip and result.outcome == "skipped"):
        raise AssertionError(str(result))


def _results(
    gin_file: _Files, gin_params: str | Sequence[str], checks: Sequence[str]
) -> Iterator[Result]:
    for check in (check for check in checks if check not in CHECKS):
        advice = _suggest(check, CHECKS) or f" There are: {', '.join(CHECKS)}."
        raise ConfigError(f"there is no check {check!r}.{advice}")
    subject = Subject(read_configuration(*_as_lists(gin_file, gin_params)))
    has_failed = False
    for check in checks:
        start = time.monotonic()
        try:
            if has_failed and check in known_answers.ANSWERS:
                raise Skipped("mend the failure above first")
            result = Result(check, "passed", _CHECKS[check](subject))
        except Skipped as reason:
            result = Result(check, "skipped", str(reason))
        except Failed as failure:
            result = Result(check, "failed", *failure.args)
        except TrainingError as error:
            cause = str(error).partition(" Its batch is in")[0]
            result = Result(check, "failed", "training broke down", cause)
        has_failed |= result.outcome == "failed"
        yield dataclasses.replace(result, seconds=time.monotonic() - start)
