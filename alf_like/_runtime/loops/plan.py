"""Hands a loop in C++ the sizes and the addresses that it works with."""

import ctypes
import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

import numpy as np

from alf_like._capture.cpu.library import load

_TYPES = {"int64": "long", "int32": "int", "float32": "float", "float64": "double"}
# The `entry` of a compiled program.
_GRAPH = """struct Graph {
  long (*repeat)(char **memory, long times, const char *goes_on, char *kept);
  char **memory;
};"""


def address(array: np.ndarray[Any, Any]) -> int:
    return array.__array_interface__["data"][0]


def _field(name: str, value: Any) -> tuple[str, int]:
    if isinstance(value, int):
        return f"long {name};", value
    if isinstance(value, ctypes.py_object):
        return f"struct Object *{name};", id(value.value)
    array = np.asarray(value)
    return f"{_TYPES.get(array.dtype.name, 'char')} *{name};", address(array)


class Plan:
    """The struct `Plan` of `file`, whose function `run` takes it and `num_arguments` more words.

    A whole number is a `long`, an array or a tensor is a pointer, and a `py_object` is an `Object`.
    """

    def __init__(self, file: str, fields: dict[str, Any], num_arguments: int) -> None:
        self._file, self._kept, self._num_arguments = file, fields, num_arguments
        self._declarations, words = zip(*map(_field, fields, fields.values()))
        self._words = np.array(words, np.int64)

    @functools.cached_property
    def run(self) -> Callable[..., int]:
        """It is compiled on first use. Only one with objects keeps Python's lock while it runs."""
        body = resources.files(__package__).joinpath(self._file).read_text(encoding="utf-8")
        library = load(f"{_GRAPH}\nstruct Plan {{ {' '.join(self._declarations)} }};\n{body}")
        has_objects = any(isinstance(value, ctypes.py_object) for value in self._kept.values())
        kind = ctypes.PYFUNCTYPE if has_objects else ctypes.CFUNCTYPE
        function = kind(*[ctypes.c_long] * (2 + self._num_arguments))(("run", library))
        return functools.partial(function, address(self._words))
