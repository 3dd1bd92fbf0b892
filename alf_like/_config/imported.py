"""Gin names for classes and functions that nobody has decorated: their import paths."""

import importlib
import inspect
import sys
from collections.abc import Hashable
from typing import Any

import gin

from alf_like.core.errors import ConfigError, _suggest

# Their selectors have no dots after this, so that `Adam` never matches `torch.optim.Adam`.
_PREFIX = "_imported."
SPAWNED_SCRIPT = "__mp_main__"  # The module of a script, in a pool of spawned processes.
_paths: dict[str, str] = {}


def find(path: str) -> Any:
    """What `package.module.name` names, or None if there is no such package."""
    first, *rest = path.split(".")
    if not rest or not first.isidentifier() or (found := _module(first)) is None:
        return None
    for length, name in enumerate(rest, 1):
        outer = ".".join([first, *rest[: length - 1]])
        inner = getattr(found, name, None)
        if inner is None and hasattr(found, "__path__"):
            inner = _module(f"{outer}.{name}")
        if inner is None:
            raise ConfigError(
                f"unknown name '{path}': {outer} has no '{name}'." + _near(name, found)
            )
        found = inner
    if not callable(found):
        raise ConfigError(f"'{path}' is no class or function. Write its value out.")
    return found


def _near(name: str, owner: Any) -> str:
    return _suggest(name, (each for each in dir(owner) if not each.startswith("_")))


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, SyntaxError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        raise ConfigError(f"cannot import '{name}': {error}.") from None


def path_of(value: Any) -> str | None:
    """The shortest path at which its package has `value`. A script's own begins with `__main__`."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str):
        return None
    parts = module.replace(SPAWNED_SCRIPT, "__main__").split(".")
    for outer in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
        for inner in (name.rpartition(".")[2], name):
            found: Any = sys.modules.get(outer)
            for step in inner.split("."):  # A lazy module would answer `getattr` by importing.
                found = getattr(found, "__dict__", {}).get(step)
            if found is value and all(map(str.isidentifier, outer.split("."))):
                return f"{outer}.{inner}"
    return None


def is_of_script(value: Any) -> bool:
    """Whether another process could not import this class or function."""
    return (path_of(value) or "__main__").startswith("__main__")


def is_decorated(value: Any) -> bool:
    return isinstance(value, Hashable) and gin.config._inverse_lookup(value) is not None


def record_of(value: Any, path: str) -> Any:
    """Gin's record for `value`, which is made now if it is no configurable."""
    if is_decorated(value):
        return gin.config._inverse_lookup(value)
    path = path if is_of_script(value) else path_of(value) or path
    selector, name = _PREFIX + path.replace(".", "__"), path.rpartition(".")[2]
    if getattr(gin.config._REGISTRY.get(selector), "wrapped", None) is not value:
        _paths[selector] = path
        record = gin.config.Configurable(value, value, name, None, None, None, None, selector)
        gin.config._REGISTRY[selector] = record
    return gin.config._REGISTRY[selector]


def written_path(selector: str) -> str | None:
    return _paths.get(selector)


def accept_bindings(record: Any) -> None:
    """From now on, `@name` gives a wrapper that takes gin's bindings. The original is untouched."""
    if record.selector not in _paths or record.wrapper is not record.wrapped:
        return
    target, name, selector = record.wrapped, record.name, record.selector
    try:
        wrapper = gin.config._decorate_fn_or_cls(
            lambda call: gin.config._make_gin_wrapper(call, target, name, selector, None, None),
            target,
            selector,
            avoid_class_mutation=True,
        )
        wrapper.__signature__ = inspect.signature(target)
    except (TypeError, ValueError):
        raise ConfigError(
            f"gin cannot see the parameters of {_paths[selector]}. Give them where it is passed, "
            f"as in @{_paths[selector]}(parameter=value)."
        ) from None
    gin.config._REGISTRY[selector] = record._replace(wrapper=wrapper)
