"""What holds for the length of a block, such as that its code is being traced into a graph."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")
_is_traced = contextvars.ContextVar("is_traced", default=False)
# If not, code may look at a tensor's value, or use NumPy, in place of several torch calls.
is_traced = _is_traced.get
may_loop = contextvars.ContextVar("may_loop", default=False)  # Whether the trace can hold loops.


class NeedsUnrolling(BaseException):
    """One pass of a loop cannot stand for them all, so the step must be traced without loops."""


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def tracing() -> contextlib.AbstractContextManager[None]:
    return setting(_is_traced, True)


def keep_fast(attributes: dict[str, Any]) -> None:
    """Undoes what looking into an object costs, which is about a tenth of its methods' time.

    `vars` gives an object a dictionary that shares its keys with the class, and CPython does not
    specialise attribute access for those. `popitem` gives the dictionary keys of its own.
    """
    dict.__setitem__(attributes, "_alf_like_placeholder", None)
    dict.popitem(attributes)
