"""Words for an object that gin cannot name, which are the same whenever its script runs again.

They tell one experiment from another. So they show the settings that the object holds or reads,
and leave out what differs between two starts, such as addresses and weights.
"""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import itertools
import os
import re
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch

from alf_like._config import code, imported
from alf_like.core._streams import isolated_streams

_LONGEST = 100
_DEEPEST = 8
_NUM_SAMPLES = 8
_MOST_ITEMS, _MOST_NUMBERS = 100_000, 10_000_000  # That count, of one container and of one array.
_PLAIN = (int, float, str, tuple)
# A variable or field is the run's own seed or budget if it has that value and such a name.
_OF_THE_RUN = {"random_seed": "seed", "root_dir": "."} | dict.fromkeys(
    ["num_env_steps", "num_iterations", "num_episodes"], "step|iter|epoch|episode|budget"
)


def _digest(content: str | bytes) -> str:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:8]


class _Word(str):
    """Stands in a description as it is."""


class Describer:
    """`settings` are those of the run, of which it looks at the seed, the budget and the folder."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._run = {n: settings[n] for n in _OF_THE_RUN if settings.get(n) is not None}
        self._classes: dict[type, str] = {}
        self._path: list[Any] = []

    @property
    def digests(self) -> dict[str, str]:
        """For each class of the script that it has met, by its name."""
        return {kind.__name__: _digest(text) for kind, text in self._classes.items()}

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
        if hasattr(type(value), "to_numpy"):  # A table, whose `repr` suits the terminal's width.
            return _array(value.to_numpy())
        if isinstance(value, argparse.Namespace | types.SimpleNamespace):
            value = vars(value)
        if isinstance(value, Mapping):
            pairs = ((key, self._unless_of_run(key, value[key])) for key in value)
            return f"{{{self._items(': '.join(map(self._text, pair)) for pair in pairs)}}}"
        if isinstance(value, list | tuple):
            return f"[{self._items(map(self._text, value))}]"
        if isinstance(value, set | frozenset):
            return f"{{{self._items(iter(sorted(map(self._text, value))))}}}"
        return self._instance(value)

    def _items(self, texts: Iterator[str]) -> str:
        return ", ".join(text for _, text in zip(range(_MOST_ITEMS), texts))

    def _call(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> str:
        named = (
            f"{key}={self._text(self._unless_of_run(key, kwargs[key]))}" for key in sorted(kwargs)
        )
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
            return self._call(name, (), getattr(value, "__dict__", {}))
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
            if own in self._classes or own.__module__ == "builtins":
                continue
            self._classes[own], functions = "", list(code.functions_of(own))
            written = code.written_by(functions)
            settings = {
                name: value
                for name, value in _public(own).items()
                if f".{name}" not in written and not hasattr(value, "__get__")
            }
            outer, self._path = self._path, []
            texts = [self._function(function, written) for function in functions]
            self._classes[own] = self._call(str(texts), (), settings)
            self._path = outer

    def _function(self, function: Any, written: Set[str] = frozenset()) -> str:
        """The names and the constants in its code, with each variable replaced by its value.

        A variable that the code writes to, such as a list of results, is no setting.
        """
        if not inspect.isfunction(function):
            return self._text(function)
        variables = function.__globals__ | code.closure_of(function)
        written = written | code.written_by([function])
        read = [self._unless_of_run(*each) for each in code.defaults_of(function).items()]
        for earlier, (kind, value) in itertools.pairwise(
            [("unknown", ""), *code.words_of(function)]
        ):
            owner = read[-1] if earlier[0] != "unknown" else None
            if kind == "unknown":
                continue
            if kind == "variable" and value in variables and value not in written:
                read.append(self._unless_of_run(value, variables[value]))
            elif kind == "attribute" and _has_field(owner, value):  # Of `args.size`, only that.
                read[-1] = self._unless_of_run(value, getattr(owner, value))
            elif kind == "constant" and isinstance(owner, dict) and type(value) is str:
                read[-1] = self._unless_of_run(value, owner.get(value, (owner, value)))
            elif kind == "constant":
                read.append(value)
            elif not (isinstance(owner, dict) and value == "get"):
                read.append(_Word(f".{value}" if kind == "attribute" else value))
        words = " ".join(map(self._text, read)).replace(" .", ".")
        return f"{function.__name__.strip('<>')}: {words}"

    def _unless_of_run(self, name: Any, value: Any) -> Any:
        """The run records these itself, and one experiment has many seeds and folders."""
        for setting, own in self._run.items():
            is_equal = type(value) in (int, float, str) or isinstance(value, os.PathLike)
            is_equal = is_equal and (value == own or str(value) == str(own))
            if is_equal and re.search(_OF_THE_RUN[setting], str(name), re.IGNORECASE):
                return _Word(setting)
        return value

    def callback(self, value: Any) -> str:
        """Its name and the numbers that it was given. The rest is mostly what it has gathered."""
        if inspect.isfunction(value):
            name, held = value.__name__, code.closure_of(value) | code.defaults_of(value)
            written = code.written_by([value])
        else:
            name, held = getattr(value, "__name__", type(value).__name__), _public(value)
            methods = (each for kind in type(value).__mro__ for each in code.functions_of(kind))
            written = code.written_by([each for each in methods if each.__name__ != "__init__"])
        numbers = {
            key: number
            for key, number in held.items()
            if type(number) in (int, float) and not written & {key, f".{key}"}
        }
        return self._call(name, (), numbers).removesuffix("()")


def _has_field(owner: Any, name: str) -> bool:
    if inspect.ismodule(owner):  # As in `config.SIZE`.
        return type(vars(owner).get(name)) in _PLAIN
    if dataclasses.is_dataclass(owner) or isinstance(owner, tuple):  # These may have slots.
        return not callable(getattr(owner, name, callable))
    return not callable(owner) and name in _public(owner)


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


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def _array(value: Any) -> str:
    flat = value.reshape(-1)
    some = flat[:: max(1, len(flat) // _MOST_NUMBERS)]
    if isinstance(some, torch.Tensor):
        some = some.detach().cpu().contiguous().view(torch.uint8).numpy()
    content = repr(some.tolist()) if some.dtype.hasobject else some.tobytes()
    return f"array{list(value.shape)} {_digest(content)}"
