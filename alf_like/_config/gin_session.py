"""Puts a configuration into gin for the length of a `with` block, and reads back what is there.

Gin's private names are used only in this package and in `core/_configurable/`, apart from the
one table that the guard leaves unwatched.
"""

import contextlib
import dataclasses
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin

from alf_like._config import alf, gin_names, imported
from alf_like._config.binding import (
    bind_all,
    bound_for,
    error_at,
    expand_macros,
    implied_imports,
    import_module,
    with_calls_spread,
)
from alf_like._config.reader import examples_folder
from alf_like._config.references import (
    CONSTANT,
    MACRO,
    FromPython,
    from_gin,
    to_gin,
)
from alf_like._config.statements import (
    Binding,
    Configuration,
    Reference,
    map_leaves,
    to_text,
)
from alf_like.core import _rules
from alf_like.core._configurable import declarations
from alf_like.core.errors import ConfigError

_WAIT_SECONDS = 5.0  # Enough for another thread to finish loading a run.
_sessions: list[Configuration] = []
_lock = threading.RLock()


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Gin's tables and the random streams are the process's, so threads would mix runs up."""
    if not _lock.acquire(timeout=_WAIT_SECONDS):
        raise ConfigError(
            "another thread is training, and a process can hold one run at a time. Use processes, "
            "as concurrent.futures.ProcessPoolExecutor does."
        )
    try:
        yield
    finally:
        _lock.release()


@contextlib.contextmanager
def _picklable_errors() -> Iterator[None]:
    """Gin wraps an error in a class that a pool of processes could not send back."""
    try:
        yield
    except Exception as error:
        original: Any = error
        while "ExceptionProxy" in type(original).__init__.__qualname__ and original.__context__:
            original = original.__context__
        if original is not error:
            type(error).__reduce__ = original.__reduce__  # type: ignore[method-assign]
        raise


@contextlib.contextmanager
def activated(
    configuration: Configuration,
    *,
    loaded_names_only: bool = False,
    scope: Sequence[str] = (),
    on_top: bool = False,
) -> Iterator[None]:
    """Make `configuration` gin's whole state, then put back what was there before.

    A `ConfigError` about a parameter gets the file and line of its binding on the way out.
    With `loaded_names_only`, bindings that would import more of alf_like are left out. With
    `on_top`, what has been bound stays.
    """
    with _alone(), _picklable_errors(), _own_tables(configuration, on_top) as outer:
        try:
            with (
                gin.unlock_config(),
                gin.config_scope(list(scope)),
                gin_names.knowing(configuration.objects),
            ):
                _put_in_force(configuration, outer, loaded_names_only)
                yield
        except ConfigError as error:
            raise error_at(
                error.parameter and where_bound(error.parameter), error.message
            ) from None


@contextlib.contextmanager
def _own_tables(configuration: Configuration, on_top: bool) -> Iterator[Configuration]:
    """Yields what the block keeps of the configuration around it."""
    tables = (gin.config._CONFIG, gin.config._OPERATIVE_CONFIG, gin.config._SINGLETONS)
    saved = [dict(table) for table in tables]
    outer = Configuration()
    if on_top:
        outer = session() if _sessions else Configuration(current_configuration().imports)
    searched = dict.fromkeys([*configuration.module_folders, str(examples_folder())])
    folders = [folder for folder in searched if folder not in sys.path]
    for table in tables:
        table.clear()
    if on_top:
        bound, called, singletons = saved
        gin.config._CONFIG.update({key: dict(values) for key, values in bound.items()})
        gin.config._SINGLETONS.update(singletons)
        if _sessions:  # Otherwise they are the calls of whatever this process did earlier.
            gin.config._OPERATIVE_CONFIG.update(called)
    sys.path.extend(folders)
    importlib.invalidate_caches()
    _sessions.append(configuration)
    try:
        yield outer
    finally:
        _sessions.pop()
        sys.path[:] = [entry for entry in sys.path if entry not in folders]
        for table, contents in zip(tables, saved):
            table.clear()
            table.update(contents)


def _put_in_force(given: Configuration, outer: Configuration, loaded_names_only: bool) -> None:
    for module, line in given.imports.items():
        if not alf.is_module(module):
            import_module(module, line)
    _sessions[-1] = own = alf.translated(given)
    bindings = own.bindings
    if loaded_names_only:
        bindings = [b for b in bindings if not b.parameter or gin_names.is_loaded(b.name)]
    own = dataclasses.replace(own, bindings=with_calls_spread(bindings))
    _sessions[-1] = dataclasses.replace(outer + own, notices=outer.notices + own.notices)
    bind_all(own)
    _sessions[-1].imports |= implied_imports(own)


def keeping_bindings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A way back into the present bindings and rules, for objects that outlive the block."""
    bindings, rules = dict(gin.config._CONFIG), _rules.version()

    @contextlib.contextmanager
    def inside() -> Iterator[None]:
        outer = gin.config._CONFIG, gin.config._OPERATIVE_CONFIG
        gin.config._CONFIG, gin.config._OPERATIVE_CONFIG = bindings, {}
        try:
            with _rules.following(rules):
                yield
        finally:
            gin.config._CONFIG, gin.config._OPERATIVE_CONFIG = outer

    return inside


def plain_values(configuration: Configuration) -> dict[str, Any]:
    """Each parameter's value by its key, with macros replaced and tuples made lists."""
    macros = configuration.macros

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, Reference):
            named = sorted(value.arguments, key=lambda pair: pair[0])
            return dataclasses.replace(value, arguments=tuple((n, plain(v)) for n, v in named))
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    bindings = (binding for binding in configuration.bindings if binding.parameter)
    return {binding.key: plain(expand_macros(binding.value, macros)) for binding in bindings}


def session() -> Configuration:
    """The active configuration, as it was written."""
    return _sessions[-1] if _sessions else Configuration()


def is_active() -> bool:
    return bool(_sessions)


def calls() -> dict[tuple[str, str], set[str]]:
    """For each `(scope, selector)` that has been called, the parameters that gin could set."""
    return {key: set(values) for key, values in gin.config._OPERATIVE_CONFIG.items()}


def export_calls() -> list[tuple[str, str, str, Any]]:
    """What gin has supplied in this process. `...` stands for a value that is not plain data."""
    used = []
    for (call_scope, selector), values in gin.config._OPERATIVE_CONFIG.items():
        for parameter, value in values.items():
            try:
                to_text(value)
            except TypeError:
                value = ...
            used.append((call_scope, selector, parameter, value))
    return used


def import_calls(used: list[tuple[str, str, str, Any]]) -> None:
    """Count the calls that a worker exported as made in this process."""
    for call_scope, selector, parameter, value in used:
        if gin_names.is_loaded(selector):
            gin.config._OPERATIVE_CONFIG.setdefault((call_scope, selector), {})[parameter] = value


def scope() -> list[str]:
    return gin.current_scope()


def scoped(name: str) -> contextlib.AbstractContextManager[Any]:
    return gin.config_scope(name)


def where_bound(parameter: str) -> str | None:
    """The file and line that set `[scope/]Configurable.parameter`."""
    bindings = session().bindings
    unscoped = parameter.rpartition("/")[2]
    matches = [b for b in bindings if f"{b.name.rpartition('.')[2]}.{b.parameter}" == unscoped]
    exact = [b for b in matches if b.key == parameter]
    return (exact or matches)[-1].where if matches else None


def writable_binding(scope: str, name: str, parameter: str, value: Any) -> Binding | None:
    """The binding that gives `value`, if gin's syntax can express it."""
    try:
        given = value.binding.given if isinstance(value, FromPython) else None
        binding = Binding(scope, name, parameter, map_leaves(from_gin, value), given=given)
        to_text(binding.value)
    except TypeError:
        return None
    return binding


def _bindings(table: Mapping[tuple[str, str], Mapping[str, Any]]) -> list[Binding]:
    found = []
    for (scope, selector), values in table.items():
        for parameter, value in values.items():
            if selector == MACRO:
                found.append(writable_binding("", scope, "", value))
            elif selector != CONSTANT:
                name = gin_names.short_name(gin.config._REGISTRY[selector])
                found.append(writable_binding(scope, name, parameter, value))
    return sorted(filter(None, found), key=lambda b: (bool(b.parameter), b.name, b.scope, b.key))


def current_configuration() -> Configuration:
    """What the user has bound, in one canonical form however it was written or included."""
    imports = session().imports if _sessions else {i.module: "" for i in gin.config._IMPORTS}
    bindings = _bindings(gin.config._CONFIG)
    return dataclasses.replace(session(), imports=dict(imports), bindings=bindings, notices=[])


def operative_defaults() -> list[Binding]:
    """The values that unset parameters took, for everything that has been built."""
    defaults = {
        call: {
            name: value
            for name, value in values.items()
            if name not in bound_for(*call) and not _is_left_to_base(call[1], name, value)
        }
        for call, values in gin.config._OPERATIVE_CONFIG.items()
    }
    return _bindings(defaults)


def _is_left_to_base(selector: str, parameter: str, value: Any) -> bool:
    """A class that inherits its constructor leaves what is unset to its configurable base."""
    target = gin.config._REGISTRY[selector].wrapped
    if not inspect.isclass(target):
        return False
    for kind in target.__mro__:
        if kind is not target and kind in declarations:
            declared = inspect.signature(target).parameters.get(parameter)
            return declared is not None and value is declared.default
        has_own = declarations[kind][1] if kind in declarations else "__init__" in vars(kind)
        if has_own:
            break
    return False


def scoped_references() -> dict[int, str]:
    """The gin name behind the `id` of each class or function that a binding passes by `@name`."""
    references = gin.config.iterate_references(gin.config._CONFIG)
    return {
        id(ref.scoped_configurable_fn): "/".join([*ref.scopes, _full_name(ref.configurable)])
        for ref in references
        if not ref.evaluate
    }


def _full_name(record: Any) -> str:
    return imported.written_path(record.selector) or record.selector


def resolve_reference(scoped_name: str) -> Any:
    return to_gin(Reference(scoped_name, False)).scoped_configurable_fn
