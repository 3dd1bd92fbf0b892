"""TensorBoard summaries, from anywhere in an algorithm, a callback or an in-process environment.

A call is written only in an iteration whose summaries are due, and is ignored outside a run. Calls
work inside compiled code too. Several scalars with one name in one step are averaged.
"""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple

from alf_like.core._tracing import setting

__all__ = ["histogram", "image", "scalar", "should_record_summaries", "text"]


class _Item(NamedTuple):
    kind: str
    name: str
    value: Any


_Sink = Callable[[_Item], None]
_sink: contextvars.ContextVar[_Sink | None] = contextvars.ContextVar("sink", default=None)


def should_record_summaries() -> bool:
    """Whether calls are being recorded, so that costly preparation can be skipped if not."""
    return _sink.get() is not None


def scalar(name: str, value: Any) -> None:
    """Record a number, or the mean of a tensor."""
    _record(_Item("scalar", name, value))


def histogram(name: str, values: Any) -> None:
    """Record the distribution of a tensor or an array."""
    _record(_Item("histogram", name, values))


def image(name: str, pixels: Any) -> None:
    """Record an image: `[H, W]`, `[C, H, W]` or `[H, W, C]`; uint8, or floats from 0 to 1."""
    _record(_Item("image", name, pixels))


def text(name: str, value: str) -> None:
    """Record text, which is shown as it is and not as Markdown."""
    _record(_Item("text", name, value))


def _record(item: _Item) -> None:
    sink = _sink.get()
    if sink is not None:
        sink(item)


def _recording_to(sink: _Sink | None) -> contextlib.AbstractContextManager[None]:
    return setting(_sink, sink)
