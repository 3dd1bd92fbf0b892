"""Finds what users' code reads from outside the algorithm while it is traced."""

import contextlib
import dis
import gc
import inspect
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

_TRUSTED = {*sys.stdlib_module_names, "alf_like", "gin", "numpy", "optree", "torch"} - {"__main__"}
_CLOCKS = (time.time, time.time_ns, time.monotonic, time.perf_counter, time.process_time)
_GLOBAL_ACCESS = ("LOAD_GLOBAL", "STORE_GLOBAL")


def is_trusted(module_name: str) -> bool:
    """Whether a module is a library's, whose state no step of ours depends on."""
    return module_name.partition(".")[0] in _TRUSTED


class OutsideReads:
    """The globals, and the attributes of users' modules and classes, that called code names.

    Args:
        on_new: Called for each, with its owner and name, before the code that names it runs.
    """

    def __init__(self, on_new: Callable[[Any, str], None]) -> None:
        self.names: list[tuple[Any, str]] = []
        self.reads_clock = False
        self._on_new = on_new
        self._seen: set[types.CodeType] = set()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        previous, collects = sys.getprofile(), gc.isenabled()
        gc.disable()  # A collection runs finalizers and callbacks that are no part of the step.
        sys.setprofile(self._note)
        try:
            yield
        finally:
            # A profiler written in C, such as cProfile, can only put itself back.
            getattr(previous, "enable", lambda: sys.setprofile(previous))()
            if collects:
                gc.enable()

    def _note(self, frame: types.FrameType, event: str, argument: Any) -> None:
        is_clock = event == "c_call" and argument in _CLOCKS
        if not is_clock and (event != "call" or frame.f_code in self._seen):
            return
        module_name = frame.f_globals.get("__name__") or ""
        if is_trusted(module_name):
            return
        self.reads_clock |= is_clock
        self._seen.add(frame.f_code)
        if is_clock or (module := sys.modules.get(module_name)) is None:
            return
        instructions = dis.get_instructions(frame.f_code)
        for name in {i.argval for i in instructions if i.opname in _GLOBAL_ACCESS}:
            if name in vars(module):
                self._add(module, name)
                self._add_attributes(vars(module)[name], frame.f_code.co_names)

    def _add_attributes(self, owner: Any, names: tuple[str, ...]) -> None:
        if inspect.ismodule(owner) or inspect.isclass(owner):
            home = owner.__name__ if inspect.ismodule(owner) else owner.__module__
            for name in () if is_trusted(home) else vars(owner).keys() & names:
                self._add(owner, name)

    def _add(self, owner: Any, name: str) -> None:
        self.names.append((owner, name))
        self._on_new(owner, name)
