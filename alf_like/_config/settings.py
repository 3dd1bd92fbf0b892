"""Lets each part of the platform declare its own fields of `TrainerConfig`.

A part has a dataclass of them, and `TrainerConfig` derives from all these dataclasses. Their
annotations are checked at run time, so their modules do without `from __future__ import`.
"""

import dataclasses
from typing import Any, TypeVar

_T = TypeVar("_T")


def by_algorithm(fallback: _T) -> _T:
    """The default of a field that is None until the algorithm's `defaults`, or this, fill it."""
    field: Any = dataclasses.field(default=None, metadata={"fallback": fallback})
    return field


def fallbacks_of(kind: Any) -> dict[str, Any]:
    """The fields that an algorithm may set, with their values for when nobody does."""
    fields = dataclasses.fields(kind)
    return {f.name: f.metadata["fallback"] for f in fields if "fallback" in f.metadata}


def names_of(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def part_of(config: object, kind: type[_T]) -> _T:
    """A copy of the fields of `config` that `kind` declares."""
    return kind(**{name: getattr(config, name) for name in names_of(kind)})
