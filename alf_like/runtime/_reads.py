"""Finds the Python state that a function uses, by following it as it runs.

It starts from the function itself and from the globals on each line that runs. An object of a
class written in Python shows which of its attributes are used, through hooks that are put on that
class for the time being. Of any other object, all that it points to counts. No package is trusted.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import dis
import functools
import gc
import io
import site
import sys
import sysconfig
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from sys import _getframe
from threading import get_ident
from typing import Any, TypeVar

import gin
import torch
from torch import Tensor, nn

from alf_like.core import _tracing, summary
from alf_like.runtime import _places, _refusals, _retrace, _tracer
from alf_like.runtime._places import MISSING, Entries, Place
from alf_like.runtime._refusals import Untraceable

_T = TypeVar("_T")
_IMMUTABLE_CLASS = 1 << 8  # The flag of those that are written in C.
_HOOKED = ("__getattribute__", "__setattr__", "__delattr__")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_TABLE_LOOKUPS = {getattr(nn.Module, name).__code__ for name in ("__getattr__", *_HOOKED[1:])}
_CLOCKS = {
    getattr(time, name + suffix)
    for name in ("time", "monotonic", "perf_counter", "process_time")
    for suffix in ("", "_ns")
}
# These point to the same objects for good.
_FIXED = (tuple, frozenset, types.MethodType, types.BuiltinFunctionType, types.MappingProxyType)
_DESCRIPTORS = (property, staticmethod, classmethod, functools.partial)
# Code that gives a step no values, and records that it only writes to.
_UNFOLLOWED = {"importlib._bootstrap", "logging", "warnings", "torch._library.simple_registry"}
_UNFOLLOWED |= {__name__, _retrace.__name__, _tracer.__name__}
_RECORDS = (sys.modules, gin.config._OPERATIVE_CONFIG, summary._sink, _tracing._is_traced)
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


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


def _is_installed(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__file__")).startswith(_INSTALLED)


class Reads:
    """
    Args:
        unimportable: Modules whose import has been tried.

    Attributes:
        places: All that the function has used, by the `id` of each one's target.
        effects: The places that it has left changed, each with what it held before.
        changed: The first of these, as a reason to run eagerly.
        obstacle: Another reason: what it has used that no place can stand for.
    """

    def __init__(self, unimportable: set[str]) -> None:
        self.places: dict[Any, Place] = {}
        self.effects: list[tuple[Place, Any]] = []
        self.changed = self.obstacle = ""
        self._unimportable = unimportable
        self._thread = get_ident()
        self._is_paused = False
        self._problem: BaseException | None = None
        self._reached: dict[int, Any] = {id(record): record for record in _RECORDS}
        self._pending: list[tuple[str, Any, bool]] = []
        self._installed: set[Place] = set()
        self._objects: dict[int, tuple[str, bool]] = {}  # Those with hooks, and their names.
        self._used: set[tuple[Any, Any]] = set()
        self._hooked: set[type] = set()
        self._names: set[str] = set()  # Of attributes, which may be those of any class.
        self._by_name: list[Entries] = []
        self._functions: dict[types.CodeType, list[tuple[Any, bool]]] = collections.defaultdict(
            list
        )
        self._of_functions: list[Place] = []
        self._called: set[types.CodeType] = set()

    def run(self, function: Callable[[], _T]) -> _T:
        modules, previous, collects = set(sys.modules), sys.gettrace(), gc.isenabled()
        self._known_modules = modules | self._unimportable
        gc.disable()  # A collection runs finalizers and callbacks that are no part of the step.
        try:
            with contextlib.ExitStack() as self._unhook:
                with self._paused():
                    self._pending.append(("the step", function, False))
                sys.settrace(self._on_call)
                try:
                    result = function()
                finally:
                    sys.settrace(previous)
                    self._is_paused = True
        finally:
            if collects:
                gc.enable()
            self._find_effects()
            if self._problem is not None:  # The function may have caught it.
                raise self._problem
        return result

    def _find_effects(self) -> None:
        # Handles of hooks are numbered, and torch keeps the count on their class.
        numbered = self.places.pop(id(_dictionary_of_class(torch.utils.hooks.RemovableHandle)), 0)
        with _outside_the_trace():
            for place in self.places.values():
                if place is not numbered and (names := place.changes()):
                    self.effects.append((place, place.copy))
                    self.changed = self.changed or (
                        f"it draws from Python's or NumPy's random numbers ({names[0]})"
                        if isinstance(place, _places.Generator)
                        else f"it changes the Python value {names[0]}; use a buffer"
                    )

    def used(self) -> list[Place]:
        """The places, without the attributes of those functions of which none was named."""
        idle = {place for place in self._of_functions if self._names.isdisjoint(place.copy)}
        return [place for place in self.places.values() if place not in idle]

    def undo(self, repeated: Reads | None = None) -> None:
        """Put back what the function has changed.

        What an installed package sets up on first use stays, as part of it may be out of sight.
        `repeated`, a later run, tells which of its changes are not of that kind.
        """
        again = {id(place.target) for place, _ in repeated.effects} if repeated else set()
        for place, content in reversed(self.effects):
            if place.can_go_back and (place not in self._installed or id(place.target) in again):
                place.write(content)

    @property
    def only_sets_up(self) -> bool:
        return all(place in self._installed for place, _ in self.effects)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """For our own work, which ends with following up all that it has found."""
        self._is_paused = True
        try:
            with _outside_the_trace():
                yield
                while self._pending:
                    name, value, is_installed = self._pending.pop()
                    if not issubclass(type(value), _places.PLAIN):
                        self._reach(name, value, is_installed)
        except Untraceable as problem:
            self._problem = self._problem or problem
            raise
        finally:
            self._is_paused = False

    # Following the code.

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code.co_name == "<module>" and module in sys.modules.keys() - self._known_modules:
            self._problem = NeedsImport(module)
            raise self._problem
        if self._is_paused or code in _HOOK_CODE or module == _refusals.__name__:
            return None
        if module in _UNFOLLOWED:
            self._is_paused, frame.f_trace_lines = True, False
            return self._on_return
        if code not in self._called:
            self._called.add(code)
            with self._paused():
                for function, is_installed in self._functions.pop(code, ()):
                    self._open_function(function, is_installed)
        return self._on_line

    def _on_return(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._is_paused = event != "return"
        return self._on_return

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        line = (id(frame.f_code), frame.f_lineno)
        if event == "line" and line not in self._used:
            with self._paused():
                instructions = _lines(frame.f_code).get(frame.f_lineno, ())
                for instruction in instructions:
                    self._note_instruction(frame.f_globals, instruction.opname, instruction.argval)
                if any(each.argval in ("getattr", "hasattr") for each in instructions):
                    at_hand = (*frame.f_code.co_consts, *frame.f_locals.values())
                    for name in (value for value in at_hand if type(value) is str):
                        self._use_name(name)
                else:
                    self._used.add(line)
        return self._on_line

    def _note_instruction(self, namespace: dict[str, Any], operation: str, name: str) -> None:
        if operation == "IMPORT_NAME":
            package = namespace.get("__package__") or ""
            for each in (name, name.partition(".")[0], package, f"{package}.{name}"):
                self._pending.append((name, sys.modules.get(each), False))
        elif operation.endswith(("_GLOBAL", "_NAME")):
            template = f"'{{}}' of {namespace.get('__name__')}"
            self._use_entry(namespace, name, template, _is_installed(namespace))
        else:
            self._use_name(name)

    # Following the data.

    def _add(self, place: Place, is_installed: bool, key: Any = None) -> None:
        self.places[id(place.target) if key is None else (id(place.target), key)] = place
        if is_installed:
            self._installed.add(place)
        self._pending += ((name, part, is_installed) for name, part in place.parts())

    def _use_entry(self, table: Any, key: str, template: str, is_installed: bool) -> None:
        if id(table) not in self.places:
            self._add(Entries(table, template, set()), is_installed)
        place = self.places[id(table)]
        if place.keys is not None:
            place.keys.add(key)
            self._pending.append((place.name_of(key), place.copy.get(key), is_installed))

    def _use_name(self, name: str) -> None:
        if name not in self._names:
            self._names.add(name)
            for place in self._by_name:
                if name in place.copy:
                    found = place.name_of(name), place.copy[name], place in self._installed
                    self._pending.append(found)

    def _watch_by_name(self, table: Any, owner: Any, is_installed: bool) -> None:
        """For what cannot show which of its attributes are used: a class, a function, a tensor."""
        kind = owner if isinstance(owner, type) else None
        label = getattr(owner, "__name__", "a tensor")
        self._by_name.append(Entries(table, f"'{{}}' of {label}", self._names, kind))
        self._add(self._by_name[-1], is_installed)

    def _use_attribute(self, owner: Any, key: str, caller: types.CodeType) -> None:
        template, is_installed = self._objects[id(owner)]
        self._use_name(key)
        for slot, descriptor in _places.slots_of(type(owner)):
            if slot == key:
                self._add(
                    _places.Member(owner, template.replace("{}", key), descriptor),
                    is_installed,
                    key,
                )
        if (table := _places.dictionary_of(owner)) is None:
            return
        self._use_entry(table, key, template, is_installed)
        if key == "__dict__" and caller not in _TABLE_LOOKUPS:
            self._pending.append((template, table, is_installed))
        elif issubclass(type(owner), nn.Module) and key not in table:
            if (keys := self.places[id(table)].keys) is not None:
                keys.update(_MODULE_TABLES)
            for inner in map(table.get, _MODULE_TABLES):
                if isinstance(inner, dict):
                    self._use_entry(inner, key, template, is_installed)

    def _reach(self, name: str, value: Any, is_installed: bool) -> None:
        if id(value) in self._reached:
            return
        self._reached[id(value)] = value
        kind = type(value)
        takes_hooks = not kind.__flags__ & _IMMUTABLE_CLASS or kind is types.ModuleType
        if (known := self.places.get(id(value))) is not None:  # So far, by some of its keys.
            known.keys = None
            self._add(known, known in self._installed)
        elif (contents := _places.contents_of(value, name)) is not None:
            self._add(contents, is_installed and not isinstance(contents, _places.Generator))
        elif issubclass(kind, type):
            self._reach_class(value)
        elif kind is types.FunctionType:
            self._watch_by_name(vars(value), value, is_installed)
            self._of_functions.append(self._by_name[-1])
            if value.__code__ in self._called:
                self._open_function(value, is_installed)
            else:
                self._functions[value.__code__].append((value, is_installed))
        elif issubclass(kind, Tensor):
            self._watch_by_name(vars(value), value, is_installed)
            if _places.has_own_memory(value):
                self._add(_places.Binding(value, name), is_installed)
        elif not takes_hooks or issubclass(kind, (*_FIXED, *_DESCRIPTORS, threading.local)):
            self._reach_through_collector(name, value, is_installed)
        if takes_hooks:
            self._reach_object(value, is_installed)

    def _reach_through_collector(self, name: str, value: Any, is_installed: bool) -> None:
        kind = type(value)
        if issubclass(kind, io.IOBase):
            self.obstacle = f"it uses the file {name}"
        elif kind in weakref.ProxyTypes:
            with contextlib.suppress(AttributeError, ReferenceError):
                self._pending.append((name, value.__repr__.__self__, is_installed))
        elif hasattr(kind, "__next__"):
            if not is_installed:  # It could not be put back, so it must not be touched.
                raise Untraceable(f"it reads the iterator {name}")
            self._add(_places.Position(value, name), is_installed)  # It may only number things.
        elif kind is types.BuiltinFunctionType and value in _CLOCKS:
            self.obstacle = "it reads the clock"
        elif kind is functools._lru_cache_wrapper:  # Its cache is said to make no difference.
            self._pending.append((name, value.__wrapped__, is_installed))
        elif kind is weakref.ref:
            self._pending.append((name, value(), is_installed))
        elif issubclass(kind, _FIXED + _DESCRIPTORS):
            self._pending += ((name, part, is_installed) for part in gc.get_referents(value))
        elif gc.get_referents(value) and not hasattr(kind, "__get__"):
            self._add(_places.Referents(value, name), is_installed)

    def _open_function(self, function: types.FunctionType, is_installed: bool) -> None:
        template = f"'{{}}' of {function.__qualname__}"
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if id(cell) not in self.places:
                self._add(_places.Cell(cell, template.replace("{}", key)), is_installed)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._pending.append((f"a default of {function.__qualname__}", defaults, is_installed))

    def _reach_class(self, kind: type) -> None:
        self._pending += (("", parent, False) for parent in kind.__bases__)
        if kind is datetime.datetime and self._names & {"now", "utcnow", "today"}:
            self.obstacle = "it reads the clock"
        if kind.__flags__ & _IMMUTABLE_CLASS or kind is _Module:
            return
        table = _dictionary_of_class(kind)
        home = sys.modules.get(table.get("__module__", ""))
        self._watch_by_name(table, kind, _is_installed(_places.dictionary_of(home) or {}))
        for key, value in list(table.items()):  # Python calls these without naming them.
            if key.startswith("__") and isinstance(value, types.FunctionType):
                self._use_name(key)

    def _reach_object(self, value: Any, is_installed: bool) -> None:
        kind = type(value)
        self._reach("", kind, False)  # Its dictionary is copied before it has any hooks.
        if issubclass(kind, type | Tensor):
            return
        label = kind.__name__
        if issubclass(kind, types.ModuleType):
            namespace: Any = _places.dictionary_of(value)
            label, is_installed = namespace.get("__name__"), _is_installed(namespace)
        self._objects[id(value)] = f"'{{}}' of {label}", is_installed
        if kind is types.ModuleType:
            value.__class__ = kind = _Module
            self._unhook.callback(object.__setattr__, value, "__class__", types.ModuleType)
        else:
            self._add(_places.Class(value, f"the class of a {label}"), is_installed, "__class__")
        if kind not in self._hooked:
            self._hooked.add(kind)
            for method in _HOOKED:
                self._hook(kind, method)

    def _hook(self, kind: type, method: str) -> None:
        own = vars(kind).get(method, MISSING)

        def hook(owner: Any, key: str, *value: Any) -> Any:
            # It names no module until it has paused, since that may have a hook too.
            is_new = id(owner) in self._objects and (id(owner), key) not in self._used
            if is_new and not self._is_paused and get_ident() == self._thread:
                self._is_paused, caller = True, _getframe(1)
                while caller.f_code in _HOOK_CODE and caller.f_back:
                    caller = caller.f_back
                with self._paused():
                    self._use_attribute(owner, key, caller.f_code)
                if key != "__dict__":
                    self._used.add((id(owner), key))
            if own is MISSING:
                return getattr(super(kind, owner), method)(key, *value)
            return own.__get__(owner)(key, *value)

        _HOOK_CODE.add(hook.__code__)
        with contextlib.suppress(TypeError):  # Some extensions' classes refuse.
            type.__setattr__(kind, method, hook)
            if own is MISSING:
                self._unhook.callback(type.__delattr__, kind, method)
            else:
                self._unhook.callback(type.__setattr__, kind, method, own)


_HOOK_CODE: set[types.CodeType] = set()


def _dictionary_of_class(kind: type) -> dict[str, Any]:
    return gc.get_referents(type.__dict__["__dict__"].__get__(kind))[0]


@contextlib.contextmanager
def _outside_the_trace() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
