"""Lets the platform's own steps take short cuts that a graph could not."""

import contextlib
import contextvars
from collections.abc import Iterator

_is_traced = contextvars.ContextVar("is_traced", default=False)
# If not, code may look at a tensor's value, or use NumPy, in place of several torch calls.
is_traced = _is_traced.get


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    token = _is_traced.set(True)
    try:
        yield
    finally:
        _is_traced.reset(token)
