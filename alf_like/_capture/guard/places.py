"""The places in which Python keeps what can change: each can be copied, compared and put back."""

import array
import collections
import contextlib
import contextvars
import gc
import operator
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_like.core._streams import GENERATORS, generator_state, set_generator_state
from alf_like.ops import _torch_private

MISSING: Any = object()
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
MODULE_TABLES = ("_modules", "_parameters", "_buffers")


def same(old: Any, new: Any) -> bool:
    """One object, or equal values of a kind that cannot change."""
    if old is new or type(old) is not type(new):
        return old is new
    if issubclass(type(old), tuple):
        return len(old) == len(new) and all(map(same, old, new))
    return issubclass(type(old), PLAIN) and bool(old == new or (old != old and new != new))


class Place:
    """Somewhere in `target` that holds a value.

    Attributes:
        name: What a message calls it. `{}` stands for the key of an entry.
        copy: What it held when it was last marked.
        keys: If not None, only these entries count.
    """

    keys: set[Any] | None = None
    changes_with_use = False  # Then a step that leaves it as it was does not depend on it.

    def __init__(self, target: Any, name: str) -> None:
        self.target, self.name = target, name
        self.mark()

    def mark(self) -> None:
        self.copy = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, content: Any) -> None:
        raise NotImplementedError

    @property
    def can_go_back(self) -> bool:
        return True

    def differences(self, content: Any) -> list[Any]:
        """The keys of the entries that are not as in `content`. Without entries, `[None]`."""
        return [] if same(content, self.read()) else [None]

    def name_of(self, key: Any) -> str:
        return self.name.replace("{}", str(key))

    def changes(self) -> list[str]:
        return list(map(self.name_of, self.differences(self.copy)))

    def parts(self) -> Iterable[tuple[str, Any]]:
        """The objects in the copy, with their names."""
        return ()


class Entries(Place):
    """A dictionary, which may be that of an object, of a module or of the class `owner`."""

    order_counts = True

    def __init__(
        self, target: Any, name: str, keys: set[Any] | None = None, owner: type | None = None
    ) -> None:
        self.keys, self._owner = keys, owner
        # A subclass may have given these methods another meaning.
        is_ordered = issubclass(type(target), collections.OrderedDict)
        self._base: Any = collections.OrderedDict if is_ordered else dict
        super().__init__(target, name)

    def read(self) -> dict[Any, Any]:
        return dict(self._base.items(self.target))

    def differences(self, content: dict[Any, Any]) -> list[Any]:
        table, keys = self.target, self.keys
        if keys is None or len(keys) > len(content):
            present = content | self.read()
            keys = present if keys is None else keys.intersection(present)  # type: ignore[assignment]
        found = [k for k in keys if not same(content.get(k, MISSING), dict.get(table, k, MISSING))]  # type: ignore[union-attr]
        is_ordered = self.keys is None and self.order_counts
        if not found and is_ordered and list(content) != list(self._base.keys(table)):
            return list(content)
        return found

    def write(self, content: dict[Any, Any]) -> None:
        base, target = self._base, self.target
        put, remove = base.__setitem__, base.__delitem__
        if self._owner is not None:  # Python caches what it finds in classes.
            target, put, remove = self._owner, type.__setattr__, type.__delattr__
        for key in self.differences(content):
            put(target, key, content[key]) if key in content else remove(target, key)
        for key in self.differences(content):  # Only their order is left.
            put(target, key, base.pop(target, key))

    def parts(self) -> Iterable[tuple[str, Any]]:
        for key, value in self.copy.items():
            if self.keys is None:
                yield self.name, key
            if self.keys is None or key in self.keys:
                yield self.name_of(key), value


class Referents(Place):
    """Any object, as the garbage collector sees it: the objects that it points to."""

    can_go_back = False

    def read(self) -> tuple[Any, ...]:
        return tuple(gc.get_referents(self.target))

    def parts(self) -> Iterable[tuple[str, Any]]:
        return ((self.name, part) for part in self.copy)


class Items(Referents):
    """A list, a set or a deque."""

    can_go_back = True

    def read(self) -> tuple[Any, ...]:
        return tuple(self.target)

    def write(self, content: tuple[Any, ...]) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(content)


class Member(Place):
    """A slot of an object, its class, or the value of a closure's cell."""

    def __init__(self, target: Any, name: str, descriptor: Any) -> None:
        self._descriptor = descriptor
        super().__init__(target, name)

    def read(self) -> Any:
        try:
            return self._descriptor.__get__(self.target)
        except (AttributeError, ValueError):
            return MISSING

    def write(self, content: Any) -> None:
        if content is MISSING:
            self._descriptor.__delete__(self.target)
        else:
            self._descriptor.__set__(self.target, content)

    def parts(self) -> Iterable[tuple[str, Any]]:
        return [(self.name, self.copy)]


class Cell(Member):
    def __init__(self, target: types.CellType, name: str) -> None:
        super().__init__(target, name, vars(types.CellType)["cell_contents"])


class Class(Member):
    def __init__(self, target: Any, name: str) -> None:
        super().__init__(target, name, vars(object)["__class__"])


class Variable(Place):
    """A context variable."""

    def read(self) -> Any:
        try:
            return self.target.get()
        except LookupError:
            return MISSING

    @property
    def can_go_back(self) -> bool:
        return self.copy is not MISSING

    def write(self, content: Any) -> None:
        self.target.set(content)

    def parts(self) -> Iterable[tuple[str, Any]]:
        return [(self.name, self.copy)]


class Bytes(Place):
    """A NumPy array, or one of Python's own."""

    def read(self) -> Any:
        return self.target.copy() if isinstance(self.target, np.ndarray) else self.target[:]

    def differences(self, content: Any) -> list[Any]:
        old, new = np.asarray(content), np.asarray(self.target)
        return [] if old.shape == new.shape and old.tobytes() == new.tobytes() else [None]

    def write(self, content: Any) -> None:
        self.target[... if isinstance(content, np.ndarray) else slice(None)] = content

    def parts(self) -> Iterable[tuple[str, Any]]:
        holds_objects = isinstance(self.copy, np.ndarray) and self.copy.dtype == object
        return ((self.name, item) for item in (self.copy.flat if holds_objects else ()))


class Position(Place):
    """How far an iterator has come, as far as it shows that."""

    changes_with_use, can_go_back = True, False

    def read(self) -> tuple[Any, ...]:
        return repr(self.target), operator.length_hint(self.target), *gc.get_referents(self.target)


class Generator(Place):
    """The state of a source of random numbers."""

    changes_with_use = True

    def read(self) -> Any:
        if isinstance(self.target, random.SystemRandom):
            return object()  # It never is as it was.
        return generator_state(self.target)

    def differences(self, content: Any) -> list[Any]:
        return [] if _fingerprint(content) == _fingerprint(self.read()) else [None]

    def write(self, content: Any) -> None:
        if not isinstance(self.target, random.SystemRandom):
            set_generator_state(self.target, content)


def _fingerprint(state: Any) -> Any:
    if isinstance(state, dict):
        return [_fingerprint(item) for item in state.values()]
    return np.asarray(state).tobytes() if isinstance(state, np.ndarray | Tensor) else state


class Binding(Place):
    """Which memory a tensor stands for, and how autograd treats it. Its values are no part."""

    def read(self) -> tuple[Any, ...]:
        tensor = self.target
        return tensor.data_ptr(), tensor.requires_grad, tensor._backward_hooks, tensor.data

    @property
    def can_go_back(self) -> bool:
        return self.copy[3].data_ptr() == self.copy[0]  # Resizing frees the old memory.

    def differences(self, content: tuple[Any, ...]) -> list[Any]:
        now, keys = self.read(), ("data", "requires_grad", "hooks")
        return [key for key, old, new in zip(keys, content, now) if not same(old, new)]

    def name_of(self, key: Any) -> str:
        return self.name + "._backward_hooks" * (key == "hooks")

    def write(self, content: tuple[Any, ...]) -> None:
        _, requires_grad, hooks, data = content
        values = {"data": data, "requires_grad": requires_grad, "hooks": hooks}
        for key in self.differences(content):
            setattr(self.target, "_backward_hooks" if key == "hooks" else key, values[key])

    def parts(self) -> Iterable[tuple[str, Any]]:
        return [(self.name, self.copy[2])]


class Values(Place):
    """The numbers in a tensor."""

    def read(self) -> Tensor:
        return self.target.detach().clone()

    def differences(self, content: Tensor) -> list[Any]:
        now = self.target.detach()
        is_alike = (now.shape, now.dtype) == (content.shape, content.dtype)
        return [] if is_alike and torch.allclose(now, content, 0, 0, True) else [None]

    def write(self, content: Tensor) -> None:
        self.target.detach().copy_(content)


def has_own_memory(tensor: Tensor) -> bool:
    return _torch_private.has_storage(tensor) and not torch.nn.parameter.is_lazy(tensor)


def contents_of(value: Any, name: str) -> Place | None:
    """For a container or a generator, the place of what it holds."""
    for kinds, place in (
        (dict, Entries),
        ((list, set, collections.deque), Items),
        ((np.ndarray, bytearray, array.array), Bytes),
        ((*GENERATORS, torch.Generator), Generator),
        (contextvars.ContextVar, Variable),
    ):
        if issubclass(type(value), kinds):
            return place(value, name)
    return None


def dictionary_of(value: Any) -> dict[str, Any] | None:
    """That of an object's attributes, which no code of its class has a say in."""
    with contextlib.suppress(AttributeError):
        table = object.__getattribute__(value, "__dict__")
        return table if isinstance(table, dict) else None
    return None


def slots_of(kind: type) -> Iterator[tuple[str, Any]]:
    for parent in kind.__mro__:
        for key, descriptor in vars(parent).items() if "__slots__" in vars(parent) else ():
            if isinstance(descriptor, types.MemberDescriptorType):
                yield key, descriptor
