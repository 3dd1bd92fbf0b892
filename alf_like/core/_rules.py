"""Which version of the platform's rules a run follows.

A correction that would change what a stored run computes applies only to runs that start after it.
So code asks `version() >= N`, and docs/reference/formats.md lists what each version has changed.
"""

import contextlib
from collections.abc import Iterator

NEWEST = 4
_versions = [NEWEST]


def version() -> int:
    return _versions[-1]


@contextlib.contextmanager
def following(number: int) -> Iterator[None]:
    _versions.append(number)
    try:
        yield
    finally:
        _versions.pop()
