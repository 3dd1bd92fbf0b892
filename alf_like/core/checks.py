"""Checks a parameter's value against its annotation."""

import collections.abc
import dataclasses
import inspect
import math
import numbers
import sys
import types
import typing
from typing import Annotated, Any, Literal

from alf_like.core.errors import _suggest

_LITERALS = (types.NoneType, bool, int, float, complex, str, bytes, list, tuple, dict)
_SEQUENCES = (list, tuple, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)
_UNIONS = (typing.Union, types.UnionType)


class BadValue(Exception):
    """The value does not fit. The message says what would."""


class _WrongType(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds for a number, or for the values of a scheduler, in `Annotated[float, Range(0, 1)]`."""

    low: float
    high: float = math.inf
    include_low: bool = True

    def check(self, value: Any) -> None:
        extremes = value.extremes() if hasattr(value, "extremes") else [value]
        for number in extremes:
            if not isinstance(number, numbers.Real):
                continue
            at_excluded_end = number == self.low and not self.include_low
            if at_excluded_end or not self.low <= float(number) <= self.high:
                raise BadValue(f"must be {self}, not {number!r}.")
        if hasattr(value, "_keep_within"):  # What it follows is not known yet.
            value._keep_within(self.low, self.high)

    def __str__(self) -> str:
        if self.high < math.inf:
            low = f"from {self.low:g} to" if self.include_low else f"above {self.low:g} and up to"
            return f"{low} {self.high:.15g}"
        return f"at least {self.low:g}" if self.include_low else f"above {self.low:g}"


Count = Annotated[int, Range(0)]
PositiveCount = Annotated[int, Range(1)]
Fraction = Annotated[float, Range(0, 1)]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, include_low=False)]


def checked(value: Any, annotation: Any) -> Any:
    """`value`, with whole floats made integers where a count is expected. Raises `BadValue`.

    An annotation that is missing (None) or not understood accepts anything.
    """
    try:
        return _fit(value, annotation)
    except _WrongType:
        for kind in (annotation, *typing.get_args(annotation)):
            # A class may know what is often given in its place.
            if why := hasattr(kind, "_why_not") and kind._why_not(value):
                raise BadValue(why) from None
        problem = f"must be {_describe(annotation)}, not {_show(value)}."
        if typing.get_origin(annotation) is Literal and isinstance(value, str):
            problem += _suggest(value, (c for c in annotation.__args__ if isinstance(c, str)))
        raise BadValue(problem) from None


def _fit(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        value = _fit(value, arguments[0])
        for bounds in arguments[1:]:
            if isinstance(bounds, Range):
                bounds.check(value)
        return value
    if origin in _UNIONS:
        # Where `int | float` tells a count from a share, 1.0 has to stay a float.
        for choice in sorted(arguments, key=lambda choice: choice is not type(value)):
            try:
                return _fit(value, choice)
            except _WrongType:
                pass
        raise _WrongType
    if origin in _SEQUENCES and isinstance(value, list | tuple):
        return _fit_items(value, origin, arguments)
    if origin is int and _is_number(value) and float(value).is_integer():
        return int(value)
    if not _accepts(value, origin, arguments):
        raise _WrongType
    return value


def _fit_items(value: Any, origin: Any, arguments: tuple[Any, ...]) -> Any:
    if not arguments or hasattr(value, "_fields"):
        return value
    if origin is tuple and arguments[-1] is not Ellipsis:
        if len(value) != len(arguments):
            raise _WrongType
        return tuple(map(_fit, value, arguments))
    return type(value)(_fit(item, arguments[0]) for item in value)


def _is_number(value: Any) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool) and abs(value) <= sys.float_info.max
    return isinstance(value, numbers.Real) and value == value


def _is_ours(kind: Any) -> bool:
    return inspect.isclass(kind) and any(
        base.__module__.startswith("alf_like.") for base in kind.__mro__
    )


def _derives_from(kind: type, ours: type) -> bool:
    """A user's copy of our class will do too. It has the same name and public attributes."""
    public = [name for name in vars(ours) if not name.startswith("_")]
    return issubclass(kind, ours) or any(
        base.__name__ == ours.__name__ and all(hasattr(base, name) for name in public)
        for base in kind.__mro__
    )


def _refuse_class_of_module(value: Any, signature: tuple[Any, ...]) -> None:
    """Where a function of tensors is expected, `nn.Tanh` is callable but is none."""
    takes, gives = signature or ([], None)
    is_of_tensors = (
        getattr(gives, "__name__", "") == "Tensor" and takes != ... and gives in takes[-1:]
    )
    if is_of_tensors and inspect.isclass(value) and hasattr(value, "forward"):
        name = value.__name__
        raise BadValue(f"takes a function or a built module, not the class {name}. Write {name}().")


def _accepts(value: Any, origin: Any, arguments: tuple[Any, ...]) -> bool:
    if origin is Literal:
        return any(type(value) is type(choice) and value == choice for choice in arguments)
    if origin is collections.abc.Callable:
        product = arguments[-1] if arguments else None
        if not _is_ours(product):
            _refuse_class_of_module(value, arguments)
            return callable(value)
        if inspect.isclass(value):
            return _derives_from(value, typing.cast(type, product))
        return callable(value) and not _is_ours(type(value))
    if origin is float:
        is_array = not isinstance(value, _LITERALS) and hasattr(value, "dtype")
        return is_array or _is_number(value)
    if origin is int or origin in _SEQUENCES:
        is_known = isinstance(value, (*_LITERALS, numbers.Number)) or _is_ours(type(value))
        return not (is_known or callable(value))
    if origin in _MAPPINGS:
        return isinstance(value, collections.abc.Mapping)
    if origin is types.NoneType:
        return value is None
    if origin in (bool, str):
        return isinstance(value, origin)
    return not _is_ours(origin) or _derives_from(type(value), origin)


def _describe(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        return _describe(arguments[0])
    if origin in _UNIONS:
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return f"({', '.join(map(_describe, arguments))})"
    if origin in _SEQUENCES:
        return f"a list (each item {_describe(arguments[0])})" if arguments else "a list"
    if origin in _MAPPINGS:
        return "a dictionary"
    if origin is collections.abc.Callable:
        if arguments and _is_ours(arguments[-1]):
            return f"a class of {arguments[-1].__name__} (written @Name)"
        return "a function or class (written @name)"
    names: dict[Any, str] = {
        int: "a whole number",
        float: "a number",
        bool: "True or False",
        str: "text in quotes",
        types.NoneType: "None",
    }
    return names.get(origin) or f"a built {getattr(origin, '__name__', origin)} (written @Name())"


def _show(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(map(_show, value[:8])) + (", ..." if len(value) > 8 else "")
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, _LITERALS):
        return repr(value)
    return f"@{value.__name__}" if hasattr(value, "__name__") else f"@{type(value).__name__}()"
