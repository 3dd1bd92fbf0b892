"""From the objects that a step is seen to use, to the places that it can get values from.

An object of a class written in Python shows which of its attributes are used. Of any other object,
all that it points to counts. No package is trusted.
"""

import collections
import contextlib
import datetime
import functools
import gc
import io
import os
import site
import sys
import sysconfig
import threading
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import gin
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from alf_like._capture.guard import places
from alf_like._capture.guard.places import MODULE_TABLES, Entries, Place
from alf_like._capture.refusals import Untraceable
from alf_like.core import _tracing, summary

_WRITTEN_IN_C = 1 << 8  # The flag of a class that cannot be changed.
_CLOCKS = {
    getattr(time, name + suffix)
    for name in ("time", "monotonic", "perf_counter", "process_time")
    for suffix in ("", "_ns")
}
_EXCHANGES = {"Queue.get", "Queue.put", "_ConnectionBase.recv", "_ConnectionBase.send"}
# These point to the same objects for good.
_FIXED = (
    *(tuple, frozenset, property, staticmethod, classmethod, functools.partial),
    *(types.MethodType, types.BuiltinFunctionType, types.MappingProxyType),
)
# These change all the time, and give a step no values. The last numbers the handles of hooks.
_RECORDS = (
    *(sys.modules, torch.ops, torch.ops.aten, gin.config._OPERATIVE_CONFIG),
    *(summary._sink, _tracing._is_traced, _tracing.may_loop),
    RemovableHandle,
)
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def _is_installed(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__file__")).startswith(_INSTALLED)


class Reach:
    """Tell it what is used, and then call `follow_up`.

    Args:
        observe: Makes an object report its attributes to `use_attribute` from now on.

    Attributes:
        places: By the `id` of each one's target, and the key of any that has one.
        installed: Those that belong to an installed package, and not to the step's own objects.
        objects: For the `id` of each that is observed, its name and whether it is installed.
        caches: The step's own functions under `functools.lru_cache`.
        obstacle: What has been used that no place can stand for.
    """

    def __init__(self, observe: Callable[[Any], None]) -> None:
        self.places: dict[Any, Place] = {}
        self.installed: set[Place] = set()
        self.objects: dict[int, tuple[str, bool]] = {}
        self.called: set[types.CodeType] = set()
        self.caches: list[Any] = []
        self.obstacle = ""
        self._observe = observe
        self._reached: dict[int, Any] = {id(record): record for record in _RECORDS}
        self._pending: list[tuple[str, Any, bool]] = []
        self._names: set[str] = set()  # Of attributes, which may be those of any class.
        self._by_name: list[Entries] = []
        self._of_functions: list[Place] = []
        self._uncalled: dict[types.CodeType, list[Any]] = collections.defaultdict(list)

    def used_places(self) -> list[Place]:
        """Without the attributes of those functions of which none was named."""
        idle = {place for place in self._of_functions if self._names.isdisjoint(place.copy)}
        return [place for place in self.places.values() if place not in idle]

    def use(self, name: str, value: Any, is_installed: bool = False) -> None:
        self._pending.append((name, value, is_installed))

    def use_code(self, code: types.CodeType) -> None:
        if code.co_qualname in _EXCHANGES:
            raise Untraceable(f"it talks to another thread or process ({code.co_qualname})")
        self.called.add(code)
        for function, is_installed in self._uncalled.pop(code, ()):
            self._open_function(function, is_installed)

    def use_global(self, namespace: dict[str, Any], key: str) -> None:
        template = f"'{{}}' of {namespace.get('__name__')}"
        self._use_entry(namespace, key, template, _is_installed(namespace))

    def use_name(self, name: str) -> None:
        if name not in self._names:
            self._names.add(name)
            for place in self._by_name:
                if name in place.copy:
                    self.use(place.name_of(name), place.copy[name], place in self.installed)

    def use_attribute(self, owner: Any, key: str) -> None:
        template, is_installed = self.objects[id(owner)]
        self.use_name(key)
        if descriptor := dict(places.slots_of(type(owner))).get(key):
            slot = places.Member(owner, template.replace("{}", key), descriptor)
            self._add(slot, is_installed, key)
        elif not key.startswith("__"):  # A field that a base class keeps in C, as in pandas.
            field = next((vars(k)[key] for k in type(owner).__mro__ if key in vars(k)), None)
            if type(field) is types.GetSetDescriptorType:
                with contextlib.suppress(Exception):  # The step will see it.
                    self.use(template.replace("{}", key), field.__get__(owner), is_installed)
        if (table := places.dictionary_of(owner)) is None:
            return
        if id(table) not in self.places:
            _tracing.keep_fast(table)
        self._use_entry(table, key, template, is_installed)
        if key == "__dict__":
            self.use(template, table, is_installed)
        elif issubclass(type(owner), nn.Module) and key not in table:
            if (keys := self.places[id(table)].keys) is not None:
                keys.update(MODULE_TABLES)
            for inner in map(table.get, MODULE_TABLES):
                if isinstance(inner, dict):
                    self._use_entry(inner, key, template, is_installed)

    def follow_up(self) -> None:
        while self._pending:
            name, value, is_installed = self._pending.pop()
            if not issubclass(type(value), places.PLAIN):
                self._reach(name, value, is_installed)

    def _add(self, place: Place, is_installed: bool, key: Any = None) -> None:
        self.places[id(place.target) if key is None else (id(place.target), key)] = place
        if is_installed:
            self.installed.add(place)
        self._pending += ((name, part, is_installed) for name, part in place.parts())

    def _use_entry(self, table: Any, key: str, template: str, is_installed: bool) -> None:
        if id(table) not in self.places:
            self._add(Entries(table, template, set()), is_installed)
        place = self.places[id(table)]
        if place.keys is not None:
            place.keys.add(key)
            self.use(place.name_of(key), place.copy.get(key), is_installed)

    def _watch_by_name(self, table: Any, owner: Any, is_installed: bool) -> Place:
        """For what cannot show which of its attributes are used: a class, a function, a tensor."""
        kind = owner if isinstance(owner, type) else None
        label = getattr(owner, "__name__", "a tensor")
        self._by_name.append(place := Entries(table, f"'{{}}' of {label}", self._names, kind))
        self._add(place, is_installed)
        return place

    def _reach(self, name: str, value: Any, is_installed: bool) -> None:
        if id(value) in self._reached:
            return
        self._reached[id(value)] = value
        kind = type(value)
        is_observable = not kind.__flags__ & _WRITTEN_IN_C or kind is types.ModuleType
        if (known := self.places.get(id(value))) is not None:  # So far, by some of its keys.
            known.keys = None
            self._add(known, known in self.installed)
        elif (contents := places.contents_of(value, name)) is not None:
            self._add(contents, is_installed and not isinstance(contents, places.Generator))
        elif issubclass(kind, type):
            self._reach_class(value)
        elif kind is types.FunctionType:
            self._of_functions.append(self._watch_by_name(vars(value), value, is_installed))
            self._uncalled[value.__code__].append((value, is_installed))
            if value.__code__ in self.called:
                self.use_code(value.__code__)
        elif issubclass(kind, Tensor):
            self._watch_by_name(vars(value), value, is_installed)
            if places.has_own_memory(value):
                self._add(places.Binding(value, name), is_installed)
        elif not is_observable or issubclass(kind, (*_FIXED, threading.local)):
            self._reach_through_collector(name, value, is_installed)
        if is_observable:
            self._reach("", kind, False)  # Its dictionary is copied before anything is put there.
            if not issubclass(kind, type | Tensor):
                self._reach_object(value, is_installed)

    def _reach_through_collector(self, name: str, value: Any, is_installed: bool) -> None:
        kind = type(value)
        if issubclass(kind, io.IOBase):
            self.obstacle = f"it uses the file {name}"
            if not is_installed:  # What is read or written could not be put back.
                raise Untraceable(self.obstacle)
        elif value is os.urandom:
            self.obstacle = "it draws from the system's random numbers"
        elif kind is types.BuiltinFunctionType and value in _CLOCKS:
            self.obstacle = "it reads the clock"
        elif kind is weakref.ref:
            self.use(name, value(), is_installed)
        elif kind in weakref.ProxyTypes:
            with contextlib.suppress(AttributeError, ReferenceError):
                self.use(name, value.__repr__.__self__, is_installed)
        elif kind is functools._lru_cache_wrapper:  # Its cache is said to make no difference.
            self.use(name, value.__wrapped__, is_installed)
            self.caches += [] if is_installed else [value]
        elif hasattr(kind, "__next__"):
            if not is_installed:  # It could not be put back, so it must not be touched.
                raise Untraceable(f"it reads the iterator {name}")
            self._add(places.Position(value, name), is_installed)  # It may only number things.
        elif issubclass(kind, _FIXED):
            self._pending += ((name, part, is_installed) for part in gc.get_referents(value))
        elif gc.get_referents(value) and not hasattr(kind, "__get__"):
            self._add(places.Referents(value, name), is_installed)

    def _open_function(self, function: types.FunctionType, is_installed: bool) -> None:
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if id(cell) not in self.places:
                self._add(places.Cell(cell, f"'{key}' of {function.__qualname__}"), is_installed)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self.use(f"a default of {function.__qualname__}", defaults, is_installed)

    def _reach_class(self, kind: type) -> None:
        self._pending += (("", parent, False) for parent in kind.__bases__)
        if kind is datetime.datetime and self._names & {"now", "utcnow", "today"}:
            self.obstacle = "it reads the clock"
        if kind.__flags__ & _WRITTEN_IN_C:
            return
        (table,) = gc.get_referents(vars(type)["__dict__"].__get__(kind))
        home = sys.modules.get(table.get("__module__", ""))
        self._watch_by_name(table, kind, _is_installed(places.dictionary_of(home) or {}))
        for key, value in list(table.items()):  # Python calls these without naming them.
            if key.startswith("__") and isinstance(value, types.FunctionType):
                self.use_name(key)

    def _reach_object(self, value: Any, is_installed: bool) -> None:
        label = type(value).__name__
        if type(value) is not types.ModuleType:
            self._add(places.Class(value, f"the class of a {label}"), is_installed, "__class__")
        if issubclass(type(value), types.ModuleType):
            namespace: Any = places.dictionary_of(value)
            label, is_installed = namespace.get("__name__"), _is_installed(namespace)
        self.objects[id(value)] = f"'{{}}' of {label}", is_installed
        self._observe(value)
