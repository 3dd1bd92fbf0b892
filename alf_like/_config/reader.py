"""Reads gin text into plain statements, within limits of size and depth."""

import ast
import contextlib
import functools
import glob
import os
import re
import sys
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from gin import config_parser

from alf_like._config import alf
from alf_like._config.statements import UNDECODED, Binding, Configuration, Macro, Reference
from alf_like.core.errors import ConfigError, _suggest

MAX_FILE_BYTES = 1_000_000
MAX_INCLUDES = 1_000
MAX_INCLUDE_DEPTH = 50
MAX_NESTING = 30
MAX_VALUES = 1_000_000

_NOT_UTF_8 = "this is not UTF-8 text. Save it as UTF-8."
_RETYPE = "syntax error. Retype or remove the character {!r}."
_SYNTAX_HELP = (
    "A line is `Name.parameter = value`, where the value is a Python literal, @name, "
    "@name(), @name(parameter=value) or %MACRO."
)


def examples_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "examples"
    return installed if installed.is_dir() else package.parent / "examples"


def read_configuration(
    gin_files: Sequence[str], gin_params: Sequence[str] = (), given: Configuration | None = None
) -> Configuration:
    """Read files, each a path or the name of an example, then `given`, and then single bindings."""
    reader = _Reader()
    for name in gin_files:
        reader.read_file(_find(os.fspath(name), [Path()], "--gin_file"), ())
    reader.result += given or Configuration()
    for text in gin_params:
        reader.read_text(text, f"--gin_param {text!r}", Path(), (), numbered=False)
    return reader.finish([os.getcwd()])


def parse_configuration(text: str, source: str, module_folders: Sequence[str]) -> Configuration:
    reader = _Reader()
    reader.read_text(text, source, Path(), ())
    return reader.finish(module_folders)


def _find(name: str, folders: Sequence[Path], where: str) -> Path:
    folders = [*folders, examples_folder()]
    wanted = Path(os.path.expanduser(name) if name.isprintable() else name)
    for folder in folders:
        for path in (folder / wanted, folder / f"{wanted}.gin"):
            if os.path.exists(path) and not os.path.isdir(path):
                return path
    near = [
        str(wanted.parent / found)
        for folder in folders
        if os.path.isdir(folder / wanted.parent)
        for found in glob.glob("*.gin", root_dir=folder / wanted.parent)
    ]
    examples = ", ".join(sorted(path.stem for path in examples_folder().glob("*.gin")))
    advice = _suggest(name, near) or f" The bundled examples are {examples}."
    raise ConfigError(f"{where}: there is no file or bundled example '{name}'.{advice}")


class _Reader:
    def __init__(self) -> None:
        self.result = Configuration()
        self._num_files = self._num_characters = 0

    def finish(self, module_folders: Sequence[str]) -> Configuration:
        _limit_macros(self.result)
        return self.result + Configuration(module_folders=list(module_folders))

    def read_file(self, path: Path, parents: tuple[Path, ...]) -> None:
        self._num_files += 1
        try:
            # A comment may be in any encoding. The parser refuses such bytes elsewhere.
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                text = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
        self._num_characters += len(text)
        if self._num_characters > MAX_FILE_BYTES:
            raise ConfigError(
                f"{path}: gin files may have {MAX_FILE_BYTES:,} characters at most, in all."
            )
        self.result.module_folders.append(str(path.resolve().parent))
        self.read_text(text, str(path), path.parent, (*parents, path.resolve()))

    def read_text(
        self, text: str, source: str, folder: Path, parents: tuple[Path, ...], numbered: bool = True
    ) -> None:
        for statement in _statements(text, source, numbered):
            where = f"{source}:{statement.location.line_num}" if numbered else source
            if isinstance(statement, config_parser.IncludeStatement):
                self._include(statement.filename, folder, where, parents)
            elif isinstance(statement, config_parser.ImportStatement):
                self.result.imports[statement.module] = where
            elif isinstance(statement, config_parser.BindingStatement):
                scope, name, parameter, value, _ = statement
                self.result.bindings.append(Binding(scope, name, parameter, value, where))

    def _include(self, name: str, folder: Path, where: str, parents: tuple[Path, ...]) -> None:
        try:
            path = _find(name, [folder, Path()], where)
        except ConfigError:
            if (text := alf.included(name)) is None:
                raise
            return self.read_text(text, f"{where}: ALF's {Path(name).name}", folder, (), False)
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


class _Unreadable(Exception):
    """Its arguments are a line number and what is wrong there."""


class _Parser(config_parser.ConfigParser):  # type: ignore[misc]
    """Gin's parser, in linear time, and giving only values that `to_text` can write."""

    def __init__(self, text: str) -> None:
        self._bracket_lines: list[int] = []
        super().__init__(text, SimpleNamespace(macro=Macro))

    def _fail(self, problem: str) -> NoReturn:
        raise _Unreadable(self._current_token.start[0], problem)

    def _raise_syntax_error(self, msg: str = "", location: Any = None) -> NoReturn:
        line = location[1] if location else self._current_token.start[0]
        problem = f"syntax error. {_SYNTAX_HELP}"
        if self._bracket_lines and self._bracket_lines[-1] < line:
            problem += f" The bracket on line {self._bracket_lines[-1]} is still open here."
        raise _Unreadable(line, problem)

    def _advance_one_token(self) -> None:
        try:
            token = self._current_token = next(self._token_generator)
        except IndentationError as error:
            problem = "this line is indented unlike those above it. Line it up with them."
            raise _Unreadable(error.lineno, problem) from None
        except tokenize.TokenError as error:
            message, (line, _) = error.args
            if "null bytes" in message:
                raise _Unreadable(line, _NOT_UTF_8) from None
            if "EOF" not in message:  # From Python 3.12 on, any bad token ends up here.
                self._raise_syntax_error(location=(None, line))
            if self._bracket_lines and "string" not in message:
                line = self._bracket_lines[-1]
            problem = "syntax error. A bracket or quote that opens here is never closed."
            raise _Unreadable(line, problem) from None
        if token.type != tokenize.COMMENT and UNDECODED in token.string:
            self._fail(_NOT_UTF_8)
        if token.type == tokenize.NAME:  # From Python 3.12 on, it takes in all that is not ASCII.
            for character in token.string:
                if not f"_{character}".isidentifier():
                    self._fail(_RETYPE.format(character))
        if token.type == tokenize.ERRORTOKEN:
            character = token.line[token.start[1] :].lstrip(" \t")[:1]
            if not character.isascii():
                self._fail(_RETYPE.format(character))
            self._raise_syntax_error()

    @contextlib.contextmanager
    def _bracket(self) -> Iterator[int]:
        if len(self._bracket_lines) == MAX_NESTING:
            self._fail("brackets are nested too deeply.")
        self._bracket_lines.append(self._current_token.start[0])
        yield self._bracket_lines[-1]
        self._bracket_lines.pop()

    def _maybe_parse_container(self) -> tuple[bool, Any]:
        if self._current_token.string not in ("(", "[", "{"):
            return False, None
        with self._bracket() as line:
            try:
                return super()._maybe_parse_container()
            except TypeError:
                problem = "a dictionary's key cannot be a list or a dictionary."
                raise _Unreadable(line, problem) from None

    def _maybe_parse_configurable_reference(self) -> tuple[bool, Any]:
        """With ALF's extension, which is arguments between the parentheses."""
        if self._current_token.string != "@":
            return False, None
        self._advance_one_token()
        name = self._parse_selector(allow_periods_in_scope=True)
        if self._current_token.string != "(":
            return True, Reference(name, False)
        arguments: list[tuple[str, Any]] = []
        names: set[str] = set()
        with self._bracket():
            self._advance()
            while self._current_token.string != ")":
                arguments.append(self._argument(names))
                if self._current_token.string == ",":
                    self._advance()
                elif self._current_token.string != ")":
                    self._raise_syntax_error()
        self._advance()
        return True, Reference(name, True, tuple(arguments))

    def _argument(self, earlier_names: set[str]) -> tuple[str, Any]:
        name = self._current_token.string
        if self._current_token.type != tokenize.NAME or name in ("True", "False", "None"):
            value = self.parse_value()
            if earlier_names:
                self._fail("syntax error. An argument without a name follows one with a name.")
            return "", value
        self._advance()
        if self._current_token.string != "=":
            self._raise_syntax_error()
        if name in earlier_names:
            self._fail(f"the argument `{name}` is given twice.")
        earlier_names.add(name)
        self._advance()
        return name, self.parse_value()

    def _maybe_parse_basic_type(self) -> tuple[bool, Any]:
        if self._current_token.string == "-":
            self._advance()
            # Gin itself reads `-%MACRO` as `%MACRO`.
            if self._current_token.type != tokenize.NUMBER:
                self._fail("syntax error. A minus sign can only stand before a number.")
            return True, -self._literal()
        if self._current_token.type in (tokenize.NAME, tokenize.NUMBER):
            return True, self._literal()
        parts = []
        while self._current_token.type == tokenize.STRING:
            parts.append(self._literal())
        if len(set(map(type, parts))) > 1:
            self._raise_syntax_error()
        return (True, parts[0][:0].join(parts)) if parts else (False, None)

    def _literal(self) -> Any:
        try:
            value = ast.literal_eval(self._current_token.string)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            self._raise_syntax_error()
        if type(value) is complex or (type(value) is int and value > sys.float_info.max):
            self._fail("this number is complex or too large.")
        self._advance()
        return value


@functools.lru_cache(maxsize=16)  # A start reads the run's stored texts again and again.
def _statements(text: str, source: str, numbered: bool) -> Sequence[Any]:
    # The tokenizer takes a line that starts with a carriage return for a blank one.
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub("[\ud800-\udfff]", UNDECODED, text)  # Undecodable bytes in a flag.
    try:
        return tuple(_Parser(text))
    except _Unreadable as error:
        line, problem = error.args
    lines = text.removesuffix("\n").split("\n")
    line = min(line, len(lines))
    if not numbered:
        raise ConfigError(f"{source}: {problem} Text needs quotes that the shell leaves alone.")
    shown = lines[line - 1].strip(" \t")[:200]
    if not shown.isprintable():
        shown = repr(shown)
    raise ConfigError(f"{source}:{line}: {problem}\n    {shown}")


def _limit_macros(configuration: Configuration) -> None:
    """Refuse macros that make values too large or too deep, without building those values."""
    macros, total = configuration.macros, 0
    for binding in {binding.key: binding for binding in configuration.bindings}.values():
        pending: list[tuple[Any, int, set[str]]] = [(binding.value, 0, set())]
        while pending:
            value, depth, inside = pending.pop()
            total += 1
            if total > MAX_VALUES or depth > 2 * MAX_NESTING:
                raise ConfigError(
                    f"{binding.where}: macros expand too far. The limit is {MAX_VALUES:,} values "
                    f"in all, {2 * MAX_NESTING} deep."
                )
            # A macro inside itself is reported when it is bound.
            if isinstance(value, Macro) and value.name in macros and value.name not in inside:
                pending.append((macros[value.name], depth + 1, inside | {value.name}))
            elif isinstance(value, Reference):
                pending += [(item, depth + 1, inside) for _, item in value.arguments]
            elif isinstance(value, list | tuple | dict):
                items = [*value, *value.values()] if isinstance(value, dict) else value
                pending += [(item, depth + 1, inside) for item in items]
