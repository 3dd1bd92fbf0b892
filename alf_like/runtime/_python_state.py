"""Watches the Python attributes of an algorithm, which a captured graph cannot see change."""

from __future__ import annotations

import collections
import contextlib
import inspect
import io
import operator
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from alf_like.core._streams import isolated_streams
from alf_like.core.hyperparameter import Hyperparameter
from alf_like.runtime._outside_reads import is_trusted

_TORCH_INTERNALS = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_PLATFORM_ATTRIBUTES = {"_attachments", "_supervision", "_declarations"}
_NUMBERS = (bool, int, float, str, np.generic)
_MISSING = object()


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, _NUMBERS) and type(old) is type(new) and bool(old == new)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.bit_generator.state


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    else:
        generator.bit_generator.state = state


def _fingerprint(state: Any) -> Any:
    if isinstance(state, dict):
        return [_fingerprint(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def _is_users_object(value: Any) -> bool:
    if isinstance(value, types.SimpleNamespace):
        return True
    is_foreign = is_trusted(type(value).__module__)
    return hasattr(value, "__dict__") and not is_foreign and not inspect.isclass(value)


class Snapshot:
    """The attributes of a module tree, and of the containers and users' objects that they hold.

    Args:
        root: The module.
        only: If given, the `(id(module), attribute)` pairs to look at.
        tensor_values: Whether to watch the values of tensors that are neither parameter nor buffer.

    Attributes:
        unregistered: Where it found trainable parameters that are not the root's.
        iterators: Where it found iterators, whose state it cannot see.
    """

    def __init__(
        self, root: nn.Module, only: set[tuple[int, str]] | None = None, tensor_values: bool = False
    ) -> None:
        self._only, self._tensor_values = only, tensor_values
        self._seen: set[int] = set()
        self._names: list[str] = []
        self._tables: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[tuple[str, Any, Any]] = []
        self._modules: list[tuple[str, dict[str, Any], set[str]]] = []
        self._outside: list[tuple[Any, str, Any]] = []
        self._registered = {id(tensor) for tensor in (*root.parameters(), *root.buffers())}
        self.unregistered: list[str] = []
        self.iterators: list[str] = []
        self._visit("", root)

    def watch_outside(self, owner: Any, key: str) -> None:
        """Also watch a global of a Python module, or an attribute of a class."""
        value = inspect.getattr_static(owner, key)
        if not (inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)):
            self._outside.append((owner, key, getattr(owner, key)))
            self._visit(key, value)

    def _watch(self, name: str, table: dict[Any, Any], key: Any) -> None:
        self._names.append(name)
        self._tables.append(table)
        self._keys.append(key)
        self._values.append(table.get(key))

    def _visit(self, name: str, value: Any) -> None:
        if value is None or isinstance(value, _NUMBERS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._visit_module(f"{name}." if name else "", value)
        elif isinstance(value, dict):
            self._containers.append((name, value, dict(value)))
            for item in value.values():
                self._visit(name, item)
        elif isinstance(value, list | set | collections.deque | tuple):
            if not isinstance(value, tuple):
                self._containers.append((name, value, list(value)))
            for item in value:
                self._visit(name, item)
        elif isinstance(value, np.ndarray):
            self._containers.append((name, value, value.copy()))
        elif isinstance(value, _GENERATORS):
            self._containers.append((name, value, _generator_state(value)))
        elif isinstance(value, Tensor):
            if id(value) in self._registered:
                return
            if isinstance(value, nn.Parameter) and value.requires_grad:
                self.unregistered.append(name)
            if self._tensor_values:
                self._containers.append((name, value, value.detach().clone()))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append(name)
        elif _is_users_object(value):
            self._visit(name, vars(value))

    def _visit_module(self, prefix: str, module: nn.Module) -> None:
        attributes = vars(module)
        if self._only is None:
            self._modules.append((prefix, attributes, set(attributes)))
        for key, child in module._modules.items():
            self._visit(prefix + key, child)
        tables = (attributes[name] for name in _MODULE_TABLES)  # TorchScript's are no dictionaries.
        for table in (attributes, *(table for table in tables if isinstance(table, dict))):
            for key, value in table.items():
                if key in _TORCH_INTERNALS or key in _MODULE_TABLES or key in _PLATFORM_ATTRIBUTES:
                    continue
                if key == "source" and isinstance(module, Hyperparameter):
                    continue  # The platform changes it, and keeps track.
                if self._only is None or (id(module), key) in self._only:
                    self._watch(prefix + key, table, key)
                    self._visit(prefix + key, value)
        # A class attribute that was read can be changed, or shadowed on the instance.
        for owner, key in self._only or ():
            is_setting = isinstance(getattr(type(module), key, _MISSING), _NUMBERS)
            if owner == id(module) and is_setting and key not in attributes:
                self._watch(prefix + key, attributes, key)
                self.watch_outside(type(module), key)

    def changes(self) -> list[str]:
        """The names of the attributes that are no longer as they were."""
        changed = []
        now = list(map(dict.get, self._tables, self._keys))
        if not all(map(operator.is_, now, self._values)):
            changed += [n for n, a, b in zip(self._names, self._values, now) if not _same(a, b)]
        for owner, key, value in self._outside:
            if not _same(value, getattr(owner, key, _MISSING)):
                changed.append(key)
        for prefix, attributes, keys in self._modules:
            changed += [prefix + key for key in attributes.keys() - keys - _PLATFORM_ATTRIBUTES]
        for name, container, copy in self._containers:
            if not _holds(container, copy):
                changed.append(name)
        return changed

    def restore(self) -> None:
        for table, key, value in zip(self._tables, self._keys, self._values):
            table[key] = value
        for owner, key, value in self._outside:
            if getattr(owner, key, _MISSING) is not value:
                setattr(owner, key, value)
        for _, attributes, keys in self._modules:
            for key in attributes.keys() - keys:
                del attributes[key]
        for _, container, copy in self._containers:
            if not _holds(container, copy):
                _refill(container, copy)


def _holds(container: Any, copy: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.tobytes() == copy.tobytes()
    if isinstance(container, Tensor):
        return container.shape == copy.shape and torch.allclose(container, copy, 0, 0, True)
    if isinstance(container, _GENERATORS):
        return bool(_fingerprint(_generator_state(container)) == _fingerprint(copy))
    if isinstance(container, dict):
        return container.keys() == copy.keys() and all(_same(copy[k], container[k]) for k in copy)
    return len(container) == len(copy) and all(map(_same, copy, container))


def _refill(container: Any, copy: Any) -> None:
    if isinstance(container, np.ndarray | Tensor):
        with torch.no_grad():
            container[...] = copy
    elif isinstance(container, _GENERATORS):
        _set_generator_state(container, copy)
    else:
        container.clear()
        is_ordered = isinstance(container, list | collections.deque)
        (container.extend if is_ordered else container.update)(copy)


@contextlib.contextmanager
def leaving_no_trace(root: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Undo what the block does to buffers, Python attributes and the global random streams."""
    snapshot = Snapshot(root, tensor_values=True)
    buffers = [(buffer, buffer.detach().clone()) for buffer in root.buffers()]
    try:
        with isolated_streams(seed):
            yield
    finally:
        snapshot.restore()
        for buffer, value in buffers:
            buffer.detach().copy_(value)


@contextlib.contextmanager
def recording_reads() -> Iterator[set[tuple[int, str]]]:
    """Collect the `(id(module), attribute)` pairs that the block reads from any module."""
    reads: set[tuple[int, str]] = set()

    def read(module: nn.Module, name: str) -> Any:
        reads.add((id(module), name))
        return object.__getattribute__(module, name)

    nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
    try:
        yield reads
    finally:
        del nn.Module.__getattribute__
