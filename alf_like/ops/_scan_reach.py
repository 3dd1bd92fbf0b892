"""What the `step` of a scan could use to tell one pass from another."""

import gc
import logging
import operator
import types
from typing import Any

import numpy as np
from torch import Tensor, nn

from alf_like.core._tracing import NeedsUnrolling

_MOST_OBJECTS = 100_000
_NOT_OPENED = (type, types.ModuleType, types.CodeType, Tensor, logging.Logger)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):  # Of its module, only the globals that it names.
        named = map(value.__globals__.get, value.__code__.co_names)
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *named]
    if hasattr(type(value), "__next__"):  # An iterator moves out of sight.
        raise NeedsUnrolling
    kind = type(value)
    # An algorithm leads to the whole trainer, from which a step takes no values.
    is_ours = kind.__module__.startswith("alf_like.") and not issubclass(kind, nn.Module | tuple)
    return [] if is_ours or issubclass(kind, _NOT_OPENED) else gc.get_referents(value)


class Reach:
    """The objects that `step` leads to, as they are now. The guard sees only changes that last."""

    def __init__(self, step: Any) -> None:
        self._objects, seen = [step], {id(step)}
        self._parts: list[list[Any]] = []
        for value in self._objects:
            self._parts.append(parts := _parts_of(value))
            self._objects += {id(part): part for part in parts if id(part) not in seen}.values()
            seen.update(map(id, parts))
            if len(seen) > _MOST_OBJECTS:
                raise NeedsUnrolling
        self._arrays = [(x, x.tobytes()) for x in self._objects if type(x) is np.ndarray]
        self._tensors = [(x, x._version) for x in self._objects if issubclass(type(x), Tensor)]

    def has_changed(self, results: list[Tensor]) -> bool:
        """Writing to a tensor counts if autograd follows that, or if it is one of the `results`."""
        written = [tensor for tensor, version in self._tensors if tensor._version != version]
        if any(x.requires_grad or any(x is result for result in results) for x in written):
            return True
        return any(array.tobytes() != content for array, content in self._arrays) or any(
            len(old) != len(new) or not all(map(operator.is_, old, new))
            for old, new in zip(self._parts, map(_parts_of, self._objects))
        )
