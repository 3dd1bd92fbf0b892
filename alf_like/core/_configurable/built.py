"""The arguments that an instance of a configurable class was built with, for a run to record."""

import contextlib
import inspect
import weakref
from collections.abc import Callable
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# For each instance: its arguments, and its settings as they were just after.
_memory: weakref.WeakKeyDictionary[Any, tuple[Arguments, dict[str, Any]]]
_memory = weakref.WeakKeyDictionary()


def remember(
    constructor: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """`args` begins with the instance. A call from a subclass's constructor does not count."""
    if inspect.unwrap(type(args[0]).__init__) is inspect.unwrap(constructor):
        with contextlib.suppress(TypeError):  # It has no hash.
            _memory[args[0]] = (args[1:], kwargs), _settings(args[0])


def _settings(instance: Any) -> dict[str, Any]:
    """The attributes that are named like parameters. A `Hyperparameter` counts as its source."""
    names = inspect.signature(type(instance)).parameters
    found = {name: getattr(instance, name, None) for name in names if _is_stored(instance, name)}
    return {name: getattr(value, "source", value) for name, value in found.items()}


def _is_stored(instance: Any, name: str) -> bool:
    attributes = getattr(instance, "__dict__", {})
    return name in attributes or name in attributes.get("_modules", ())


def arguments_of(instance: Any) -> Arguments | None:
    """Those that would build it as it is now: a setting that was assigned since counts as one."""
    try:
        (args, kwargs), earlier = _memory[instance]
    except (KeyError, TypeError):
        return None
    args, kwargs = by_name(type(instance), args, kwargs)
    now = _settings(instance)
    return args, kwargs | {name: now[name] for name in now if now[name] is not earlier.get(name)}


def by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The same call, with a name for each argument if all can have one."""
    with contextlib.suppress(TypeError, ValueError):  # It has no signature.
        first = list(inspect.signature(function).parameters.values())[: len(args)]
        if len(first) == len(args) and all(p.kind is p.POSITIONAL_OR_KEYWORD for p in first):
            return (), {p.name: value for p, value in zip(first, args)} | kwargs
    return args, kwargs


def build_again(instance: Any) -> None:
    """In place, so that what it was not given comes from the present bindings and defaults."""
    if arguments := arguments_of(instance):
        instance.__init__(*arguments[0], **arguments[1])
        _memory[instance] = arguments, _settings(instance)
