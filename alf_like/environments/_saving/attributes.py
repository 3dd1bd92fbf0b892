"""Copies the state of an environment and its wrappers, as far as that state is plain data."""

import collections
import copy
import inspect
import itertools
import logging
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from alf_like.core._plain import NotPlain, decode, encode
from alf_like.core._streams import GENERATORS, generator_state, set_generator_state
from alf_like.core._table import is_tensor
from alf_like.core._tracing import keep_fast

# These describe how the environment was built, and a new one is built in the same way.
_SETTINGS = {"spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata"}
_SETTINGS |= {"_ezpickle_args", "_ezpickle_kwargs", "autoreset_mode"}
_STATELESS = (type, pathlib.PurePath, np.dtype, np.ufunc, logging.Logger, range, slice)
_SEQUENCES = (list, tuple, collections.deque)
_MUTABLE = (list, dict, set, collections.deque, np.ndarray, *GENERATORS)
_ENVIRONMENTS = (gymnasium.Env, gymnasium.vector.VectorEnv)
_WRAPPERS = (gymnasium.Wrapper, gymnasium.vector.VectorWrapper)
_MAX_OBJECT_DEPTH = 3

_Path = tuple[Any, ...]


def _layers(env: Any) -> list[Any]:
    """The wrappers, outermost first, and then the environment itself, ready to be looked into."""
    keep_fast(vars(env))
    return [env, *_layers(env.env)] if isinstance(env, _WRAPPERS) else [env]


def copy_layers(env: Any, opaque: list[str], before_reset: bool = False) -> dict[str, Any]:
    """The plain state of every layer. The names of what is left out are added to `opaque`."""
    holders = _layers(env)
    states = [_copy_state(holder, opaque, before_reset=before_reset) for holder in holders]
    seen: dict[int, _Path] = {}
    links: list[tuple[_Path, _Path]] = []
    for number, (holder, state) in enumerate(zip(holders, states)):
        _find_links(holder, state, (number,), seen, links)
    return {"states": states, "links": encode(links)}


def restore_layers(env: Any, saved: dict[str, Any], wrappers_only: bool = False) -> list[str]:
    """Undo `copy_layers`. Returns the names of the helper objects that `env` does not have."""
    holders = _layers(env)
    missing: list[str] = []
    restored: dict[int, Any] = {}
    for holder, state in zip(holders, saved["states"], strict=True):
        if not wrappers_only or isinstance(holder, _WRAPPERS):
            _restore_state(holder, state, restored, missing)
    for path, original in [] if missing or wrappers_only else decode(saved["links"]):
        value: Any = holders
        for key in original:
            value = _items(value)[key]
        _put(holders, path, value)
    return missing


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


def _is_stateless(value: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = (*_STATELESS, torch.device, torch.dtype) if torch else _STATELESS
    return isinstance(value, kinds) or inspect.isroutine(value) or inspect.ismodule(value)


def _attributes(holder: Any) -> dict[str, Any]:
    skipped = _SETTINGS if isinstance(holder, _ENVIRONMENTS) else set()
    if isinstance(holder, _WRAPPERS):  # Any other `env` is part of the state.
        skipped = skipped | {"env"}
    return {name: value for name, value in vars(holder).items() if name not in skipped}


def _copy_state(
    holder: Any, opaque: list[str], depth: int = 0, before_reset: bool = False
) -> dict[str, Any]:
    """The plain state of an object. The names of what is left out are added to `opaque`."""
    kind = type(holder).__name__
    state: dict[str, Any] = {"kind": kind, "values": {}, "spaces": {}, "objects": {}}
    attributes = _attributes(holder)
    if _saves_itself(holder):
        try:
            state["own"] = encode(holder.state_dict(), copy_tensors=True)
        except NotPlain as problem:
            opaque.append(f"{kind}.state_dict() ({problem})")
        except Exception:
            if not before_reset:  # Until then, what it reads may not exist.
                raise
        attributes = {
            name: value
            for name, value in attributes.items()
            if name == "_np_random" or isinstance(value, gymnasium.Space)
        }
    views = set() if isinstance(holder, _WRAPPERS) else _overlapping_arrays(attributes)
    for name, value in attributes.items():
        if _is_stateless(value):
            continue
        if isinstance(value, gymnasium.Space):
            state["spaces"][name] = encode([space._np_random for space in _subspaces(value)])
            continue
        try:
            if name in views:
                raise NotPlain
            state["values"][name] = encode(value, copy_tensors=True)
        except NotPlain:
            if depth < _MAX_OBJECT_DEPTH and _is_simple_object(value):
                state["objects"][name] = _copy_state(value, opaque, depth + 1, before_reset)
            else:
                opaque.append(f"{kind}.{name}")
    return state


def _overlapping_arrays(attributes: dict[str, Any]) -> set[str]:
    """Views of one another, which change together as separate copies would not."""
    arrays = [item for item in attributes.items() if isinstance(item[1], np.ndarray)]
    overlapping: set[str] = set()
    for (name, value), (other_name, other) in itertools.combinations(arrays, 2):
        if value is not other and np.may_share_memory(value, other):
            overlapping |= {name, other_name}
    return overlapping


def _tensors_that_share(attributes: dict[str, Any]) -> set[str]:
    """A view, and the tensor that it is of. They are restored in place, so that they stay so."""
    tensors = {name: value for name, value in attributes.items() if is_tensor(value)}
    views = [t for t in tensors.values() if t._base is not None and 0 not in t.stride()]
    own = [view for view in views if any(view._base is tensor for tensor in tensors.values())]
    ids = {id(each) for view in own for each in (view, view._base)}
    return {name for name, tensor in tensors.items() if id(tensor) in ids}


def _find_links(
    value: Any,
    state: dict[str, Any] | None,
    path: _Path,
    seen: dict[int, _Path],
    links: list[tuple[_Path, _Path]],
) -> None:
    """Note each further path to one mutable thing, such as a generator that a helper was given."""
    is_mutable = state is not None or isinstance(value, _MUTABLE)
    if is_mutable and seen.setdefault(id(value), path) is not path:
        links.append((path, seen[id(value)]))
    elif state is not None:
        for name in (*state["values"], *state["objects"]):
            _find_links(vars(value)[name], state["objects"].get(name), (*path, name), seen, links)
    elif isinstance(value, (dict, *_SEQUENCES)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (tuple, *_MUTABLE)):
                _find_links(item, None, (*path, key), seen, links)


def _items(value: Any) -> Any:
    return value if isinstance(value, (dict, *_SEQUENCES)) else vars(value)


def _put(container: Any, path: _Path, value: Any) -> Any:
    """`container` with `value` at `path`. Only a tuple has to be made anew."""
    if not path:
        return value
    key, items = path[0], _items(container)
    item = _put(items[key], path[1:], value)
    if item is items[key]:
        return container
    if isinstance(container, tuple):
        return (*container[:key], item, *container[key + 1 :])
    items[key] = item
    return container


def _refill(present: Any, value: Any) -> bool:
    """Load `value` into `present`, if things out of our sight may well refer to that."""
    if type(present) is not type(value):
        return False
    if isinstance(value, GENERATORS):
        bits = getattr(value, "bit_generator", None)
        if bits is not None and type(present.bit_generator) is not type(bits):
            return False
        set_generator_state(present, generator_state(value))
    elif isinstance(value, np.ndarray) and _is_foreign_memory(present):
        if (present.shape, present.dtype) != (value.shape, value.dtype):
            return False
        present[...] = value
    else:
        return False
    return True


def _is_foreign_memory(array: np.ndarray) -> bool:
    """Whether `array` is a window on memory that is not NumPy's, such as a simulator's."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner is not None and array.flags.writeable


def _restore_state(
    holder: Any, state: dict[str, Any], restored: dict[int, Any], missing: list[str]
) -> None:
    """`restored` has what is already filled, by id: two names for it may have parted since."""
    attributes = vars(holder)
    shared = _tensors_that_share(attributes)
    for name, saved in state["values"].items():
        # Decoding shares tensors, and the environment may change its own in place.
        present, value = attributes.get(name), decode(copy.deepcopy(saved), "cuda")
        if id(present) not in restored and _refill(present, value):
            restored[id(present)] = present
        elif name in shared and is_tensor(value) and attributes[name].shape == value.shape:
            attributes[name].detach().copy_(value)
        elif is_tensor(present) and is_tensor(value):  # Checkpoints load onto the CPU.
            attributes[name] = value.to(attributes[name].device)
        else:
            attributes[name] = value
    for name, generators in state["spaces"].items():
        if isinstance(attributes.get(name), gymnasium.Space):
            for space, generator in zip(_subspaces(attributes[name]), decode(generators)):
                space._np_random = generator
    for name, inner in state["objects"].items():
        present = attributes.get(name)
        if type(present).__name__ != inner["kind"]:
            missing.append(f"{state['kind']}.{name}")
            continue
        if id(present) in restored:
            present = attributes[name] = copy.copy(present)
        restored[id(present)] = present
        _restore_state(present, inner, restored, missing)
    if "own" in state:
        holder.load_state_dict(decode(copy.deepcopy(state["own"]), "cuda"))
        if not _alike(holder.state_dict(), decode(state["own"], "cuda")):
            raise ValueError("state_dict() differs from what load_state_dict was given")


def _alike(ours: Any, saved: Any) -> bool:
    """Equal in value, as far as that can be told: loading may turn a list into an array."""
    if isinstance(ours, dict) and isinstance(saved, dict):
        return all(key in ours and _alike(ours[key], saved[key]) for key in saved)
    if isinstance(ours, _SEQUENCES) and isinstance(saved, _SEQUENCES):
        return len(ours) == len(saved) and all(map(_alike, ours, saved))
    try:
        return bool(np.allclose(ours, saved, rtol=1e-6, atol=0, equal_nan=True))
    except (TypeError, ValueError):
        return True
