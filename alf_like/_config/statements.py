"""Gin's statements as plain data that remembers its file and line, and their text."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

UNDECODED = "\ufffd"  # Stands for bytes that are not UTF-8.
PARTIAL = "functools.partial"
IN_PYTHON = "in Python"  # In place of a file and a line.
UNNAMED = "from_python"  # `@from_python('...')` describes an object that has no name.


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/name` or, with `evaluate`, `@scope/name(arguments)`.

    `arguments` are pairs of a name and a value. A positional one has an empty name.
    """

    scoped_name: str
    evaluate: bool
    arguments: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), hash=False)

    @property
    def scope(self) -> str:
        return self.scoped_name.rpartition("/")[0]

    @property
    def name(self) -> str:
        return self.scoped_name.rpartition("/")[2]

    def renamed(self, name: str) -> Reference:
        return dataclasses.replace(
            self, scoped_name=self.scoped_name.removesuffix(self.name) + name
        )

    def deferred(self) -> Reference:
        """The class or function itself, with the arguments filled in."""
        bare = Reference(self.scoped_name, False)
        return Reference(PARTIAL, True, (("", bare), *self.arguments)) if self.arguments else bare

    def called(self) -> Reference:
        """Undoes `deferred`, so that a partial has the name and the arguments of its function."""
        first = self.arguments[0][1] if self.name == PARTIAL and self.arguments else None
        if isinstance(first, Reference) and not first.evaluate:
            return Reference(first.scoped_name, True, self.arguments[1:])
        return self


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """An object from Python, and the instances of built-in classes within it."""

    value: Any
    instances: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/name.parameter = value`. The definition of a macro has no parameter.

    With `given`, the run uses that very object, and `value` is what it records.
    """

    scope: str
    name: str
    parameter: str
    value: Any
    where: str = ""
    given: Given | None = dataclasses.field(default=None, compare=False)

    @property
    def key(self) -> str:
        scoped_name = f"{self.scope}/{self.name}" if self.scope else self.name
        return f"{scoped_name}.{self.parameter}" if self.parameter else scoped_name

    @property
    def names(self) -> list[str]:
        """Of what it configures, and of all that it refers to."""
        return [self.name] * bool(self.parameter) + [each.name for each in references(self.value)]

    @property
    def descriptions(self) -> list[str]:
        """Of the objects without a name that it refers to."""
        return [each.arguments[0][1] for each in references(self.value) if each.name == UNNAMED]

    def __str__(self) -> str:
        return f"{self.key} = {to_text(self.value)}"


@dataclasses.dataclass
class Configuration:
    """Statements, in order, and the folders in which to look for the user's modules.

    Attributes:
        objects: What cannot be imported, by the name or the description that stands for it.
        code: A digest of each class among those objects, by its name.
    """

    imports: dict[str, str] = dataclasses.field(default_factory=dict)  # module: where
    bindings: list[Binding] = dataclasses.field(default_factory=list)
    module_folders: list[str] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)  # On how it was translated.
    objects: dict[str, Any] = dataclasses.field(default_factory=dict)
    code: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def macros(self) -> dict[str, Any]:
        return {binding.key: binding.value for binding in self.bindings if not binding.parameter}

    def __add__(self, later: Configuration) -> Configuration:
        return Configuration(
            self.imports | later.imports,
            self.bindings + later.bindings,
            list(dict.fromkeys(self.module_folders + later.module_folders)),
            objects=self.objects | later.objects,
            code=self.code | later.code,
        )

    def __str__(self) -> str:
        lines = [*(f"import {module}" for module in self.imports), *map(str, self.bindings)]
        return "".join(f"{line}\n" for line in lines)


def to_text(value: Any) -> str:
    """`value` in gin's syntax. Raises `TypeError` for an object that has no such form."""
    if isinstance(value, Reference):
        inside = ", ".join(f"{name and f'{name}='}{to_text(v)}" for name, v in value.arguments)
        return f"@{value.scoped_name}{f'({inside})' if value.evaluate else ''}"
    if isinstance(value, Macro):
        return f"%{value.name}"
    if isinstance(value, list):
        return f"[{', '.join(map(to_text, value))}]"
    if type(value) is tuple:
        return f"({', '.join(map(to_text, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_text(k)}: {to_text(v)}" for k, v in value.items()) + "}"
    if type(value) is float and not math.isnan(value):
        return repr(value).replace("inf", "1e999")
    if value is None or type(value) in (bool, int, str, bytes):
        return repr(value).replace(UNDECODED, "\\ufffd")
    raise TypeError(f"{value!r} cannot be written in a gin file")


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value
        for _, argument in value.arguments if isinstance(value, Reference) else ():
            yield from leaves(argument)


def references(value: Any) -> list[Reference]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Reference)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` gets a reference after its arguments have been mapped."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is dict:
        return {function(key): map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, Reference) and value.arguments:
        arguments = tuple((name, map_leaves(function, item)) for name, item in value.arguments)
        value = dataclasses.replace(value, arguments=arguments)
    return function(value)
