"""Follows a function as it runs, to find the Python state that it uses and that it changes.

It sees the globals on each line that runs, and the attributes of each object that the function has
come to, through hooks that are put on the object's class for the time being.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from sys import _getframe
from threading import get_ident
from typing import Any, TypeVar

from torch import nn

from alf_like._capture import refusals, tracer
from alf_like._capture.guard import eval_mode, places, retrace
from alf_like._capture.guard.places import MISSING, Place
from alf_like._capture.guard.reach import Reach
from alf_like._capture.refusals import Untraceable
from alf_like.ops import _torch_private

_T = TypeVar("_T")
_HOOKED = ("__getattribute__", "__setattr__", "__delattr__")
# They ask for a module's whole `__dict__`, but only to look up one name.
_LOOKUPS = {getattr(nn.Module, name).__code__ for name in ("__getattr__", *_HOOKED[1:])}
# Code that gives a step no values.
_UNFOLLOWED = {"importlib._bootstrap", "logging", "warnings", "_py_warnings"}
_UNFOLLOWED |= {"torch._library.simple_registry"}
_UNFOLLOWED |= {__name__, eval_mode.__name__, retrace.__name__, tracer.__name__}
_hook_code: set[types.CodeType] = set()


class NeedsImport(BaseException):
    """The function imports this module for the first time, which must not happen in a trace."""


class _Module(types.ModuleType):
    """The class of a module while it is followed, since its own takes no hooks."""


@functools.cache
def _lines(code: types.CodeType) -> dict[int | None, list[dis.Instruction]]:
    """The instructions of each line that name a global, an attribute or a module."""
    lines = collections.defaultdict(list)
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname and instruction.positions:
            lines[instruction.positions.lineno].append(instruction)
    return lines


class Reads:
    """One run of a function.

    Args:
        tried: Modules whose import has been tried.

    Attributes:
        reach: All that the function has used.
        changed: The first thing that it has left changed, as a reason to run eagerly.
    """

    def __init__(self, tried: set[str]) -> None:
        self.reach = Reach(self._observe)
        self.changed = ""
        self._effects: list[tuple[Place, Any]] = []
        self._tried = tried
        self._thread = get_ident()
        self._is_paused = False
        self._problem: BaseException | None = None
        self._noted: set[tuple[int, Any]] = set()  # Lines of code, and attributes of objects.
        self._hooked: set[type] = set()

    @property
    def objection(self) -> str:
        return self.changed or self.reach.obstacle

    @property
    def only_sets_up(self) -> bool:
        """Whether all that it has changed belongs to installed packages."""
        return all(place in self.reach.installed for place, _ in self._effects)

    def run(self, function: Callable[[], _T]) -> _T:
        previous, collects = sys.gettrace(), gc.isenabled()
        self._known_modules = self._tried.union(sys.modules)
        gc.disable()  # A collection runs finalizers and callbacks that are no part of the step.
        try:
            with contextlib.ExitStack() as self._unhook:
                with self._paused():
                    self.reach.use("the step", function)
                sys.settrace(self._on_call)
                try:
                    return function()
                finally:
                    sys.settrace(previous)
                    self._is_paused = True
        finally:
            if collects:
                gc.enable()
            self._find_effects()
            if self._problem is not None:  # The function may have caught it.
                raise self._problem

    def _find_effects(self) -> None:
        with _outside_the_trace():
            for place in self.reach.places.values():
                if names := place.changes():
                    self._effects.append((place, place.copy))
                    self.changed = self.changed or (
                        f"it draws from Python's or NumPy's random numbers ({names[0]})"
                        if isinstance(place, places.Generator)
                        else f"it changes the Python value {names[0]}; use a buffer, and change it "
                        "in place, as with copy_ or add_"
                    )

    def undo(self, repeated: Reads) -> None:
        """Put back what the function has changed.

        What an installed package sets up on first use stays, as part of it may be out of sight.
        `repeated`, a later run, tells which of its changes are not of that kind.
        """
        again = {id(place.target) for place, _ in repeated._effects}
        for place, content in reversed(self._effects):
            is_set_up = place in self.reach.installed and id(place.target) not in again
            if place.can_go_back and not is_set_up:
                place.write(content)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """For our own work, which ends with following up all that it has found."""
        self._is_paused = True
        try:
            with _outside_the_trace():
                yield
                self.reach.follow_up()
        except Untraceable as problem:
            self._problem = self._problem or problem
            raise
        finally:
            self._is_paused = False

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code.co_name == "<module>" and module in sys.modules.keys() - self._known_modules:
            self._problem = NeedsImport(module)
            raise self._problem
        if self._is_paused or code in _hook_code or module == refusals.__name__:
            return None
        if module in _UNFOLLOWED:
            self._is_paused, frame.f_trace_lines = True, False
            return self._on_return
        if code not in self.reach.called:
            with self._paused():
                self.reach.use_code(code)
        return self._on_line

    def _on_return(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._is_paused = event != "return"
        return self._on_return

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        line = (id(frame.f_code), frame.f_lineno)
        if event == "line" and line not in self._noted:
            with self._paused():
                instructions = _lines(frame.f_code).get(frame.f_lineno, ())
                for instruction in instructions:
                    self._note_instruction(frame.f_globals, instruction.opname, instruction.argval)
                if any(each.argval in ("getattr", "hasattr") for each in instructions):
                    at_hand = (*frame.f_code.co_consts, *frame.f_locals.values())
                    for name in (value for value in at_hand if type(value) is str):
                        self.reach.use_name(name)
                else:
                    self._noted.add(line)
        return self._on_line

    def _note_instruction(self, namespace: dict[str, Any], operation: str, name: str) -> None:
        if operation == "IMPORT_NAME":
            package = namespace.get("__package__") or ""
            for each in (name, name.partition(".")[0], package, f"{package}.{name}"):
                self.reach.use(name, sys.modules.get(each))
        elif operation.endswith(("_GLOBAL", "_GLOBALS", "_NAME")):
            self.reach.use_global(namespace, name)
        else:
            self.reach.use_name(name)

    def _observe(self, value: Any) -> None:
        if type(value) is types.ModuleType:
            value.__class__ = _Module
            self._unhook.callback(object.__setattr__, value, "__class__", types.ModuleType)
        if type(value) not in self._hooked:
            self._hooked.add(type(value))
            for method in _HOOKED:
                self._hook(type(value), method)

    def _hook(self, kind: type, method: str) -> None:
        own, objects = vars(kind).get(method, MISSING), self.reach.objects

        def hook(owner: Any, key: str, *value: Any) -> Any:
            # It names no module until it has paused, since that may have a hook too.
            is_new = not self._is_paused and (id(owner), key) not in self._noted
            if is_new and id(owner) in objects and get_ident() == self._thread:
                caller = _getframe(1)
                while caller.f_code in _hook_code and caller.f_back:
                    caller = caller.f_back
                if key != "__dict__" or caller.f_code not in _LOOKUPS:
                    self._is_paused = True
                    with self._paused():
                        self._noted.add((id(owner), key))
                        self.reach.use_attribute(owner, key)
            if own is MISSING:
                return getattr(super(kind, owner), method)(key, *value)
            return own.__get__(owner)(key, *value)

        _hook_code.add(hook.__code__)
        with contextlib.suppress(TypeError):  # Some extensions' classes refuse.
            type.__setattr__(kind, method, hook)
            if own is MISSING:
                self._unhook.callback(type.__delattr__, kind, method)
            else:
                self._unhook.callback(type.__setattr__, kind, method, own)


@contextlib.contextmanager
def _outside_the_trace() -> Iterator[None]:
    with _torch_private.without_function_modes(), _torch_private.without_dispatch_modes():
        yield
