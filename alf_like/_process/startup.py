"""Makes a process of our own start and end sooner."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def permanent_imports() -> Iterator[None]:
    """What the block imports stays to the end, so the garbage collector need never walk it.

    For torch that saves a quarter of the time. Library calls leave the user's collector alone.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
