"""Refuses bindings that have no effect, so that no mistake in a gin file goes unnoticed."""

import logging
from collections.abc import Callable, Collection

from alf_like._config import gin_session
from alf_like._config.audit import Verdict, audit
from alf_like.core import _ranks
from alf_like.core.errors import ConfigError
from alf_like.trainers.config import TrainerConfig

_log = logging.getLogger(__name__)


def check_bindings(
    config: TrainerConfig, why_unused: Callable[[str], str | None], accepted: Collection[str]
) -> list[str]:
    """Raise, warn or give notice. Returns the keys of the bindings that have no effect.

    Args:
        why_unused: Says why the feature of a key is not in use, if it is not.
        accepted: The keys that an earlier start of the run found idle and let pass.
    """
    for notice in gin_session.session().notices:
        _log.info("%s", notice)
    findings = [f for f in audit(why_unused) if f.verdict is not Verdict.NOT_YET]
    new = [finding for finding in findings if finding.key not in accepted]
    mistakes = [str(finding) for finding in new if finding.verdict is Verdict.MISTAKE]
    # The ranks of `--nproc` get only the final bindings, and not what may have excused one.
    if mistakes and config.unused_bindings == "error" and _ranks.current().is_first:
        remedy = "To train all the same, set TrainerConfig.unused_bindings = 'warn'."
        raise ConfigError("\n".join([*mistakes, remedy]))
    for finding in new:
        is_mistake = finding.verdict is Verdict.MISTAKE
        _log.log(logging.WARNING if is_mistake else logging.INFO, "%s", finding)
    return sorted(finding.key for finding in findings if finding.key)


def warn_of_bindings_never_used(why_unused: Callable[[str], str | None]) -> None:
    """At the end of a run: the bindings that code might have used later, and did not."""
    for finding in audit(why_unused):
        if finding.verdict is Verdict.NOT_YET:
            _log.warning("%s", finding)
