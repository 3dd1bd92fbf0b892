"""Reads gin text into plain statements that remember their file and line, and writes it back."""

from __future__ import annotations

import dataclasses
import math
import os
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gin import config_parser

from alf_like.core.errors import ConfigError, _suggest

MAX_FILE_BYTES = 1_000_000
MAX_INCLUDES = 1_000
MAX_INCLUDE_DEPTH = 50

_SYNTAX_HELP = (
    "A line is `Name.parameter = value`, where the value is a Python literal, @name, @name() "
    "or %MACRO."
)


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/name` or, with `evaluate`, `@scope/name()`."""

    scoped_name: str
    evaluate: bool


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/name.parameter = value`. The definition of a macro has no parameter."""

    scope: str
    name: str
    parameter: str
    value: Any
    where: str = ""

    @property
    def key(self) -> str:
        scoped_name = f"{self.scope}/{self.name}" if self.scope else self.name
        return f"{scoped_name}.{self.parameter}" if self.parameter else scoped_name

    def __str__(self) -> str:
        return f"{self.key} = {to_text(self.value)}"


@dataclasses.dataclass
class Configuration:
    """Statements, in order, and the folders in which to look for the user's modules."""

    imports: dict[str, str] = dataclasses.field(default_factory=dict)  # module: where
    bindings: list[Binding] = dataclasses.field(default_factory=list)
    module_folders: list[str] = dataclasses.field(default_factory=list)

    def __add__(self, later: Configuration) -> Configuration:
        return Configuration(
            self.imports | later.imports,
            self.bindings + later.bindings,
            list(dict.fromkeys(self.module_folders + later.module_folders)),
        )

    def __str__(self) -> str:
        lines = [*(f"import {module}" for module in self.imports), *map(str, self.bindings)]
        return "".join(f"{line}\n" for line in lines)


def examples_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "examples"
    return installed if installed.is_dir() else package.parent / "examples"


def read_configuration(gin_files: Sequence[str], gin_params: Sequence[str] = ()) -> Configuration:
    """Read files, each a path or the name of a bundled example, and then single bindings."""
    reader = _Reader()
    for name in gin_files:
        reader.read_file(_find(os.fspath(name), [Path()], "--gin_file"), ())
    for text in gin_params:
        reader.read_text(text, f"--gin_param {text!r}", Path(), (), numbered=False)
    return reader.result + Configuration(module_folders=[os.getcwd()])


def parse_configuration(text: str, source: str, module_folders: Sequence[str]) -> Configuration:
    reader = _Reader()
    reader.read_text(text, source, Path(), ())
    return reader.result + Configuration(module_folders=list(module_folders))


def _find(name: str, folders: Sequence[Path], where: str) -> Path:
    folders = [*folders, examples_folder()]
    wanted = Path(name).expanduser()
    for folder in folders:
        for path in (folder / wanted, folder / f"{wanted}.gin"):
            if os.path.exists(path) and not os.path.isdir(path):
                return path
    near = [
        str(wanted.with_name(path.name)) if wanted.name else path.name
        for folder in folders
        for path in (folder / wanted).parent.glob("*.gin")
    ]
    examples = ", ".join(sorted(path.stem for path in examples_folder().glob("*.gin")))
    advice = _suggest(name, near) or f" The bundled examples are {examples}."
    raise ConfigError(f"{where}: there is no file or bundled example '{name}'.{advice}")


class _Delegate(config_parser.ParserDelegate):  # type: ignore[misc]
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


class _Reader:
    def __init__(self) -> None:
        self.result = Configuration()
        self._num_files = 0

    def read_file(self, path: Path, parents: tuple[Path, ...]) -> None:
        self._num_files += 1
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_FILE_BYTES + 1)
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
        if len(text) > MAX_FILE_BYTES:
            raise ConfigError(f"{path}: a gin file may have {MAX_FILE_BYTES:,} characters at most.")
        self.result += Configuration(module_folders=[str(path.resolve().parent)])
        self.read_text(text, str(path), path.parent, (*parents, path.resolve()))

    def read_text(
        self, text: str, source: str, folder: Path, parents: tuple[Path, ...], numbered: bool = True
    ) -> None:
        for statement in _statements(text, source, numbered):
            where = f"{source}:{statement.location.line_num}" if numbered else source
            if isinstance(statement, config_parser.IncludeStatement):
                self._include(_find(statement.filename, [folder, Path()], where), where, parents)
            elif isinstance(statement, config_parser.ImportStatement):
                self.result.imports[statement.module] = where
            elif isinstance(statement, config_parser.BindingStatement):
                scope, name, parameter, value, _ = statement
                self.result.bindings.append(Binding(scope, name, parameter, value, where))

    def _include(self, path: Path, where: str, parents: tuple[Path, ...]) -> None:
        if path.resolve() in parents:
            example = examples_folder() / path.name
            # A user's own ppo_cart_pole.gin may well build on the bundled one.
            if not example.is_file() or example.resolve() in parents:
                raise ConfigError(f"{where}: {path} ends up including itself. Remove this line.")
            path = example
        if len(parents) > MAX_INCLUDE_DEPTH or self._num_files > MAX_INCLUDES:
            raise ConfigError(
                f"{where}: too many includes. The limit is {MAX_INCLUDES:,} in all, "
                f"{MAX_INCLUDE_DEPTH} deep."
            )
        self.read_file(path, parents)


def _statements(text: str, source: str, numbered: bool) -> Iterator[Any]:
    line, parser = 1, None
    try:
        parser = config_parser.ConfigParser(text, _Delegate())
        for statement in parser:
            line = statement.location.line_num + 1
            yield statement
        return
    except SyntaxError as error:
        line, problem = error.lineno or line, f"syntax error. {_SYNTAX_HELP}"
    except tokenize.TokenError:
        problem = "a bracket or quote that opens here is never closed."
    except RecursionError:
        problem = "brackets are nested too deeply."
    except TypeError:
        problem = "a dictionary's key cannot be a list or a dictionary."
    lines = text.split("\n")
    while line < len(lines) and lines[line - 1].strip()[:1] in ("", "#"):
        line += 1
    if not numbered:
        raise ConfigError(f"{source}: {problem} Text needs quotes that the shell leaves alone.")
    shown = lines[min(line, len(lines)) - 1].strip()[:200]
    if not shown.isprintable():
        shown = repr(shown)
    raise ConfigError(f"{source}:{line}: {problem}\n    {shown}")


def to_text(value: Any) -> str:
    """`value` in gin's syntax. Raises `TypeError` for an object that has no such form."""
    if isinstance(value, Reference):
        return f"@{value.scoped_name}{'()' if value.evaluate else ''}"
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
        return repr(value)
    raise TypeError(f"{value!r} cannot be written in a gin file")
