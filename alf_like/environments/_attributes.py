"""Copies the state of an environment and its wrappers, as far as that state is plain data."""

from __future__ import annotations

import inspect
import itertools
import logging
import pathlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from alf_like.core._plain import NotPlain, decode, encode

# These describe how the environment was built, and a new one is built in the same way.
_SETTINGS = {"env", "spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata"}
_SETTINGS |= {"_ezpickle_args", "_ezpickle_kwargs"}
_STATELESS = (type, pathlib.PurePath, np.dtype, np.ufunc, logging.Logger, range, slice)
_MUTABLE = (list, dict, set, np.ndarray, np.random.Generator, np.random.RandomState)
_MAX_OBJECT_DEPTH = 3


def layers(env: Any) -> Iterator[Any]:
    """The wrappers, outermost first, and then the environment itself."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def _saves_itself(holder: Any) -> bool:
    return hasattr(type(holder), "state_dict") and hasattr(type(holder), "load_state_dict")


def _subspaces(space: Any) -> Iterator[Any]:
    yield space
    inner = getattr(space, "spaces", ())
    for subspace in inner.values() if isinstance(inner, dict) else inner:
        yield from _subspaces(subspace)


def _is_simple_object(value: Any) -> bool:
    """Whether all the state of `value` is in its `__dict__`."""
    kind: Any = type(value)
    has_slots = any(getattr(base, "__slots__", ()) for base in kind.__mro__)
    return hasattr(value, "__dict__") and kind.__new__ is object.__new__ and not has_slots


def copy_state(holder: Any, opaque: list[str], depth: int = 0) -> dict[str, Any]:
    """The plain state of an object. The names of what is left out are added to `opaque`."""
    state: dict[str, Any] = {"values": {}, "spaces": {}, "objects": {}}
    attributes = {name: value for name, value in vars(holder).items() if name not in _SETTINGS}
    if _saves_itself(holder):
        try:
            state["own"] = _detached(holder.state_dict())
        except NotPlain as problem:
            opaque.append(f"{type(holder).__name__}.state_dict() ({problem})")
        attributes = {
            name: value
            for name, value in attributes.items()
            if name == "_np_random" or isinstance(value, gymnasium.Space)
        }
    shared = _sharing_memory(attributes) if isinstance(holder, gymnasium.Env) else set()
    for name, value in attributes.items():
        if isinstance(value, _STATELESS) or inspect.isroutine(value) or inspect.ismodule(value):
            continue
        if isinstance(value, gymnasium.Space):
            state["spaces"][name] = encode([space._np_random for space in _subspaces(value)])
            continue
        try:
            if name in shared and not isinstance(holder, gymnasium.Wrapper):
                raise NotPlain
            state["values"][name] = _detached(value)
        except NotPlain:
            if name not in shared and depth < _MAX_OBJECT_DEPTH and _is_simple_object(value):
                state["objects"][name] = copy_state(value, opaque, depth + 1)
            else:
                opaque.append(f"{type(holder).__name__}.{name}")
    return state


def _detached(value: Any) -> Any:
    return encode(value, copy_tensors=True)


def _sharing_memory(attributes: dict[str, Any]) -> set[str]:
    """Attributes that change together, which separate copies would not."""
    mutable = [item for item in attributes.items() if isinstance(item[1], _MUTABLE)]
    shared: set[str] = set()
    for (name, value), (other_name, other) in itertools.combinations(mutable, 2):
        are_arrays = isinstance(value, np.ndarray) and isinstance(other, np.ndarray)
        if value is other or (are_arrays and np.may_share_memory(value, other)):
            shared |= {name, other_name}
    return shared


def restore_state(holder: Any, state: dict[str, Any]) -> None:
    for name, value in state["values"].items():
        vars(holder)[name] = decode(value)
    for name, generators in state["spaces"].items():
        for space, generator in zip(_subspaces(getattr(holder, name)), decode(generators)):
            space._np_random = generator
    for name, inner in state["objects"].items():
        restore_state(getattr(holder, name), inner)
    if "own" in state:
        holder.load_state_dict(decode(state["own"]))
