"""The values in gin's tables: references with arguments, and objects from Python."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import gin

from alf_like._config import gin_names, imported
from alf_like._config.statements import (
    PARTIAL,
    UNNAMED,
    Binding,
    Macro,
    Reference,
    map_leaves,
    to_text,
)
from alf_like.core import _rules
from alf_like.core._configurable import built, checked_argument, without_defaults
from alf_like.core.errors import ConfigError, _suggest

MACRO, CONSTANT = "gin.macro", "gin.constant"
_TAKES_A_CLASS = ("_ctor", "_cls", "_class", "env_name")


class _Reference(gin.config.ConfigurableReference):  # type: ignore[misc]
    """Gin evaluates a reference by copying it."""

    def __init__(self, statement: Reference) -> None:
        record = self._configurable = gin_names.lookup(statement.name)
        self._scoped_selector = statement.renamed(record.selector).scoped_name
        *self._scopes, self._selector = self._scoped_selector.split("/")
        self._evaluate, self.arguments = statement.evaluate, statement.arguments
        function = self._scoped_configurable_fn = gin.config._decorate_with_scope(
            record, self._scopes
        )
        if self._scopes and inspect.isclass(function):  # Gin's subclass would hide it.
            with contextlib.suppress(ValueError):
                function.__signature__ = inspect.signature(record.wrapped)  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[Any]:
        """So that `gin.config.iterate_references` finds those in the arguments."""
        return (value for _, value in self.arguments)

    def __deepcopy__(self, memo: Any) -> Any:
        if not self.arguments:
            return super().__deepcopy__(memo)
        # These stand for objects that Python had built, which took no defaults before rules 3.
        with without_defaults() if _rules.version() < 3 else contextlib.nullcontext():
            arguments = copy.deepcopy(self.arguments)
            args = [value for name, value in arguments if not name]
            return self.scoped_configurable_fn(*args, **{n: v for n, v in arguments if n})


class FromPython:
    """Gives the very object. Its built-in parts are first built again, as gin would build them."""

    def __init__(self, binding: Binding) -> None:
        assert binding.given is not None
        self.binding, self._value = binding, binding.given.value
        self._instances = list(binding.given.instances)

    def __deepcopy__(self, memo: Any) -> Any:
        while self._instances and _rules.version() >= 3:
            built.build_again(self._instances.pop(0))
        return self._value


def to_gin(leaf: Any) -> Any:
    if isinstance(leaf, Macro):
        return gin.config.ParserDelegate().macro(leaf.name)
    return _Reference(leaf) if isinstance(leaf, Reference) else leaf


def from_gin(leaf: Any) -> Any:
    if isinstance(leaf, FromPython):
        return leaf.binding.value
    if isinstance(leaf, gin.config.ConfigurableReference):
        selector, scope = leaf.configurable.selector, "/".join(leaf.scopes)
        if selector == CONSTANT:
            with contextlib.suppress(TypeError):
                to_text(gin.config._CONSTANTS[scope])
                return gin.config._CONSTANTS[scope]
        if selector in (MACRO, CONSTANT):
            return Macro(scope)
        name = gin_names.short_name(leaf.configurable)
        arguments = tuple((n, map_leaves(from_gin, v)) for n, v in getattr(leaf, "arguments", ()))
        return Reference(f"{scope}/{name}" if scope else name, leaf.evaluate, arguments)
    record = gin.config._inverse_lookup(leaf) if callable(leaf) else None
    return leaf if record is None else Reference(gin_names.short_name(record), False)


def with_partials(value: Any, parameter: str, bound: Collection[tuple[str, str]]) -> Any:
    """Makes a partial of each `@Name(arguments)` that is not to be called yet.

    That is so where `parameter` takes a class, and where the first argument, such as a wrapper's
    environment, is still missing. `bound` has the selector and the parameter of each binding.
    """
    if type(value) in (list, tuple):
        return type(value)(with_partials(item, parameter, bound) for item in value)
    if type(value) is dict:
        return {key: with_partials(item, "", bound) for key, item in value.items()}
    if not isinstance(value, Reference) or not value.arguments or value.name == UNNAMED:
        return value
    arguments = tuple((name, with_partials(item, name, bound)) for name, item in value.arguments)
    value, record = dataclasses.replace(value, arguments=arguments), gin_names.lookup(value.name)
    if gin_names.short_name(record) == PARTIAL:
        return value.renamed(PARTIAL)
    first = next(iter(_parameters(record.wrapped).values()), None)
    is_missing = (
        first is not None
        and first.default is first.empty
        and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
        and not dict(arguments).keys() & {"", first.name}
        and (record.selector, first.name) not in bound
    )
    return value.deferred() if is_missing or parameter.endswith(_TAKES_A_CLASS) else value


def _parameters(target: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except ValueError:  # It is written in C.
        return {}


def check_value(record: Any, parameter: str, value: Any) -> None:
    """Before anything is built. `value` has its macros expanded."""
    with contextlib.suppress(_KnownOnlyLater):
        check_object(record, parameter, map_leaves(_stand_in, value))


def check_object(record: Any, parameter: str, value: Any) -> None:
    target = record.wrapped
    function = target.__init__ if inspect.isclass(target) else target
    if not imported.written_path(record.selector):  # Nothing says that its annotations are true.
        checked_argument(record.name, function, parameter, value)


def check_arguments(reference: Reference) -> None:
    reference = reference.called()
    record = gin_names.lookup(reference.name)
    for name, value in reference.arguments:
        if name:
            check_name(reference.name, name, record)
            check_value(record, name, value)


def check_name(name: str, parameter: str, record: Any) -> None:
    known = _parameters(record.wrapped)
    takes_any = not known or any(p.kind is p.VAR_KEYWORD for p in known.values())
    if parameter not in known and not takes_any:
        raise no_such_parameter(name, parameter, record)


def no_such_parameter(name: str, parameter: str, record: Any) -> ConfigError:
    names = gin_names.parameters(record)
    advice = _suggest(parameter, names) or f" It has: {', '.join(names)}."
    return ConfigError(f"{name} has no parameter '{parameter}' to set.{advice}")


class _KnownOnlyLater(Exception):
    """The value is what a function returns, so it is checked when it is passed."""


def _stand_in(leaf: Any) -> Any:
    """Something of the type that `leaf` will have, made without running any constructor."""
    if isinstance(leaf, Macro):
        raise _KnownOnlyLater
    if not isinstance(leaf, Reference):
        return leaf
    target = gin_names.lookup(leaf.name).wrapped
    if not leaf.evaluate:
        return target
    if not inspect.isclass(target) or target.__new__ is not object.__new__:
        raise _KnownOnlyLater
    if inspect.isabstract(target) or hasattr(target, "extremes"):
        raise _KnownOnlyLater
    return object.__new__(target)
