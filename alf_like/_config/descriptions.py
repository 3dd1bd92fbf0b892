"""Words for an object that gin cannot name, which are the same whenever its script runs again.

They tell one experiment from another. So they show the settings that the object holds or reads,
and leave out what differs between two starts, such as addresses and weights.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch

from alf_like._config import imported
from alf_like.core._streams import isolated_streams

_LONGEST = 100
_DEEPEST = 8
_NUM_SAMPLES = 8
_MOST_ITEMS, _MOST_NUMBERS = 100_000, 10_000_000  # That count, of one container and of one array.
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_COLLECTING = ("append", "add", "extend", "update", "setdefault", "pop", "clear")


def _digest(content: str | bytes) -> str:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:8]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)
        else:
            yield instruction


def _functions_of(kind: type) -> Iterator[types.FunctionType]:
    """Those that the class itself defines, without decorators."""
    for member in vars(kind).values():
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        member = inspect.unwrap(member) if inspect.isfunction(member) else None
        if inspect.isfunction(member) and member.__module__ == kind.__module__:
            yield member


def names_in_code(module: str) -> Iterator[tuple[Any, str, set[str]]]:
    """For each function of a loaded module: its class or itself, its name, and what it names."""
    for owner in list(vars(sys.modules[module]).values()) if module in sys.modules else ():
        if inspect.isclass(owner) and owner.__module__ == module:
            functions = list(_functions_of(owner))
        else:
            is_own = inspect.isfunction(owner) and owner.__module__ == module
            functions = [inspect.unwrap(owner)] if is_own else []
        for function in filter(inspect.isfunction, functions):
            steps = _instructions(function.__code__)
            yield owner, function.__name__, {s.argval for s in steps if s.opcode in dis.hasname}


class _Word(str):
    """Stands in a description as it is."""


class Describer:
    """`code` is a digest of the script's classes and functions that it has met."""

    def __init__(self) -> None:
        self._code: dict[Any, str] = {}
        self._path: list[Any] = []

    @property
    def code(self) -> str:
        return _digest(" ".join(sorted(self._code.values()))) if self._code else ""

    def __call__(self, value: Any) -> str:
        text = self._text(value)
        return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 12]}... {_digest(text)}"

    def _text(self, value: Any) -> str:
        if isinstance(value, _Word):
            return value
        if len(self._path) > _DEEPEST or any(value is outer for outer in self._path):
            return "..."
        self._path.append(value)
        try:
            return self._by_kind(value)
        finally:
            self._path.pop()

    def _by_kind(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | str | bytes):
            return repr(value)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if inspect.isclass(value):
            self._note_class(value)
            return value.__name__
        if isinstance(value, functools.partial):
            return self._call(self._text(value.func), value.args, value.keywords)
        if inspect.ismethod(value):
            return f"{self._text(value.__self__)}.{value.__name__}"
        if inspect.isroutine(value):
            is_own = inspect.isfunction(value) and imported.is_of_script(value)
            return self._function(inspect.unwrap(value)) if is_own else value.__name__
        if isinstance(value, np.ndarray | torch.Tensor):
            return _array(value)
        if isinstance(value, Mapping):
            return f"{{{self._items(f'{self._text(k)}: {self._text(value[k])}' for k in value)}}}"
        if isinstance(value, list | tuple):
            return f"[{self._items(map(self._text, value))}]"
        if isinstance(value, set | frozenset):
            return f"{{{self._items(iter(sorted(map(self._text, value))))}}}"
        return self._instance(value)

    def _items(self, texts: Iterator[str]) -> str:
        return ", ".join(text for _, text in zip(range(_MOST_ITEMS), texts))

    def _call(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> str:
        named = (f"{key}={self._text(kwargs[key])}" for key in sorted(kwargs))
        return f"{name}({', '.join([*map(self._text, args), *named])})"

    def _instance(self, value: Any) -> str:
        kind: Any = type(value)
        name = self._text(kind)
        if isinstance(value, torch.nn.Module):
            if value.extra_repr() or kind.__repr__ is not torch.nn.Module.__repr__:
                return " ".join(_without_addresses(repr(value)).split())
            numbers = {n: v for n, v in _public(value).items() if isinstance(v, int | float | str)}
            del numbers["training"]
            return self._call(name, value.children(), numbers)
        if is_dataset(value):
            return f"{name} of {len(value)} samples, {_digest(self._contents(value))}"
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return self._call(name, (), fields)
        if kind.__repr__ is object.__repr__:
            return self._call(name, (), _public(value))
        return _without_addresses(repr(value))

    def _contents(self, dataset: Any) -> str:
        """The arrays and datasets that it holds, and a few samples unless they come out anew."""
        held = [v for v in _public(dataset).values() if _holds_samples(v, len(dataset))]
        places = np.linspace(0, len(dataset) - 1, min(len(dataset), _NUM_SAMPLES), dtype=int)
        readings = set()
        for _ in range(2):
            # The run reports a sample that cannot be read, and names it.
            with isolated_streams(seed=0), contextlib.suppress(Exception):
                readings.add(self._text([dataset[place] for place in places.tolist()]))
        return self._text(held) + (readings.pop() if len(readings) == 1 else "")

    def _note_class(self, kind: type) -> None:
        for own in (base for base in kind.__mro__ if imported.is_of_script(base)):
            if own in self._code or own.__module__ == "builtins":
                continue
            self._code[own], functions = "", list(_functions_of(own))
            written = _written([s for each in functions for s in _instructions(each.__code__)])
            settings = {
                name: value
                for name, value in _public(own).items()
                if f".{name}" not in written and not hasattr(value, "__get__")
            }
            outer, self._path = self._path, []
            texts = [self._function(function, written) for function in functions]
            self._code[own] = self._call(f"{own.__name__} {texts}", (), settings)
            self._path = outer

    def _function(self, function: Any, written: Set[str] = frozenset()) -> str:
        """The names and the constants in its code, with each variable replaced by its value.

        A variable that the code writes to, such as a list of results, is no setting.
        """
        if not inspect.isfunction(function):
            return self._text(function)
        steps = list(_instructions(function.__code__))
        self._code[function.__code__] = " ".join(
            step.opname + (self._text(step.argval) if step.opname in _CONSTANTS else step.argrepr)
            for step in steps
        )
        variables, written = function.__globals__ | _closure(function), written | _written(steps)
        read = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        owner = None  # What the step before has read.
        for step in steps:
            kind, value = step.opname, step.argval
            if kind in _VARIABLES:
                is_setting = value in variables and value not in written
                read.append(variables[value] if is_setting else _Word(value))
            elif kind in _ATTRIBUTES and _has_field(owner, value):
                read[-1] = getattr(owner, value)  # Of `args.size`, only the size counts.
            elif kind in _ATTRIBUTES:
                read.append(_Word(f".{value}"))
            elif kind in _CONSTANTS and isinstance(owner, dict) and type(value) is str:
                read[-1] = owner.get(value, (owner, value))
            elif kind in _CONSTANTS and not _is_bookkeeping(value):
                read.append(value)
            owner = read[-1] if read and kind in (*_VARIABLES, *_ATTRIBUTES, *_CONSTANTS) else None
        words = " ".join(map(self._text, read)).replace(" .", ".")
        return f"{function.__name__.strip('<>')}: {words}"


def _written(steps: Sequence[dis.Instruction]) -> set[str]:
    """The variables that are assigned or filled, and after a dot each such attribute."""
    names, starts = set(), {}
    for earlier, step in itertools.pairwise([*steps[:1], *steps]):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname in _VARIABLES:
            starts[start] = step.argval
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            names.add(step.argval)
        elif step.opname in ("STORE_ATTR", "STORE_SUBSCR"):  # `counts[key] += 1` writes `counts`.
            names |= {starts.get(start), f".{step.argval}"}
        elif step.opname in _ATTRIBUTES and step.argval in _COLLECTING:
            names |= {starts.get(start), f".{earlier.argval}"}
    return names


def _has_field(owner: Any, name: str) -> bool:
    if dataclasses.is_dataclass(owner) or isinstance(owner, tuple):  # These may have slots.
        return not callable(getattr(owner, name, callable))
    return not callable(owner) and not inspect.ismodule(owner) and name in _public(owner)


def _holds_samples(value: Any, count: int) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == count or (
            isinstance(value, tuple) and all(map(torch.is_tensor, value))
        )
    return isinstance(value, np.ndarray | torch.Tensor | torch.utils.data.Dataset)


def is_dataset(value: Any) -> bool:
    is_indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    is_other = isinstance(value, str | bytes) or hasattr(value, "keys") or hasattr(value, "dtype")
    return is_indexed and not is_other


def _public(owner: Any) -> dict[str, Any]:
    return {name: v for name, v in getattr(owner, "__dict__", {}).items() if name[:1] != "_"}


def _closure(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _is_bookkeeping(constant: Any) -> bool:
    """None, or the names of a call's keywords, which only some versions of Python load."""
    are_names = type(constant) is tuple and all(str(name).isidentifier() for name in constant)
    return constant is None or are_names


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def _array(value: Any) -> str:
    flat = value.reshape(-1)
    some = flat[:: max(1, len(flat) // _MOST_NUMBERS)]
    if isinstance(some, torch.Tensor):
        some = some.detach().cpu().contiguous().view(torch.uint8).numpy()
    content = repr(some.tolist()) if some.dtype.hasobject else some.tobytes()
    return f"array{list(value.shape)} {_digest(content)}"
