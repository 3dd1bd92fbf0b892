"""Turns state into the few types that `torch.load(weights_only=True)` accepts, and back.

NumPy values, deques, sets and random generators become tagged tuples of plain values. Nothing here
imports or calls anything that the data names.
"""

import functools
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from alf_like.core._streams import generator_state, set_generator_state

_TAG = "__alf_like__"
_SCALARS = (type(None), bool, int, float, complex, str)
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (set, frozenset, tuple)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_MAX_DEPTH = 50
_MAX_INT_BITS = 2000  # torch does not load integers of more than 255 bytes.


class NotPlain(TypeError):
    """The value holds an object that is not data."""


def _is_scalar(value: Any) -> bool:
    if type(value) is int:
        return value.bit_length() <= _MAX_INT_BITS
    return type(value) in _SCALARS


def _looks_tagged(value: Any) -> bool:
    return type(value) is tuple and bool(value) and type(value[0]) is str and value[0] == _TAG


def encode(value: Any, copy_tensors: bool = False, _depth: int = 0) -> Any:
    """A copy of `value` that can be saved. It shares the tensors, unless told to copy them."""
    kind = type(value)
    if _is_scalar(value):
        return value
    if _depth > _MAX_DEPTH:
        raise NotPlain(f"it refers to itself, or is nested more than {_MAX_DEPTH} deep")

    def inner(item: Any) -> Any:
        return encode(item, copy_tensors, _depth + 1)

    if kind in (list, tuple) and not _looks_tagged(value):
        return kind(map(inner, value))
    if kind is dict and all(map(_is_scalar, value)):
        return {key: inner(item) for key, item in value.items()}
    if kind is bytes:
        return (_TAG, "bytes", bytearray(b"." + value))  # torch cannot load an empty one.
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if not value.is_cpu:
            return (_TAG, "on a GPU", value.detach().cpu())
        return value.detach().clone() if copy_tensors else value.detach()
    if torch and isinstance(value, torch.Generator):
        return (_TAG, "torch.Generator", value.get_state())
    if torch and kind is torch.Size:
        return (_TAG, "torch.Size", list(value))
    return (_TAG, *map(inner, _take_apart(value)))


def _take_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
        tag = "array" if kind is np.ndarray else "scalar"
        return (tag, value.tobytes(), value.dtype.str, value.shape)
    if kind is int:
        return ("int", hex(value))
    if kind is deque:
        return ("deque", list(value), value.maxlen)
    if kind in _COLLECTIONS.values():
        return (kind.__name__, list(value))
    if kind in _MAPPINGS.values():
        return (kind.__name__, list(value.items()))
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ("defaultdict", list(value.items()), value.default_factory.__name__)
    is_known = kind is np.random.Generator and type(value.bit_generator) in _BIT_GENERATORS.values()
    if is_known or kind in (random.Random, np.random.RandomState):
        return (kind.__name__, generator_state(value))
    raise NotPlain(f"it holds a {kind.__name__}, which is not plain data")


def decode(value: Any, gpu: Any = "cpu") -> Any:
    """Tensors that were on a GPU go to the device `gpu`."""
    kind, inner = type(value), functools.partial(decode, gpu=gpu)
    if kind is dict:
        return {key: inner(item) for key, item in value.items()}
    if _looks_tagged(value) and value[1] == "on a GPU":
        return value[2].to(gpu)
    if _looks_tagged(value):
        return _put_together(value[1], *map(inner, value[2:]))
    return kind(map(inner, value)) if kind in (list, tuple) else value


def _put_together(tag: str, content: Any, *details: Any) -> Any:
    if tag == "bytes":
        return bytes(content[1:])
    if tag in ("array", "scalar"):
        array = np.ndarray(details[1], details[0], bytearray(content))
        return array.copy() if tag == "array" else array[()]
    if tag == "int":
        return int(content, 16)
    if tag == "deque":
        return deque(content, details[0])
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    if tag == "defaultdict":
        return defaultdict(_FACTORIES[details[0]], content)
    generator: Any
    if tag.startswith("torch."):
        import torch

        if tag == "torch.Size":
            return torch.Size(content)
        generator = torch.Generator()
    elif tag == "Random":
        generator = random.Random()
    else:  # NumPy's `Generator` or `RandomState`.
        kind = np.random.RandomState if tag == "RandomState" else np.random.Generator
        generator = kind(_BIT_GENERATORS[content["bit_generator"]]())
    set_generator_state(generator, content)
    return generator
