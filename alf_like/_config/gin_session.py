"""Puts a configuration into gin for the length of a `with` block, and reads back what is there.

Gin's private names are used only in this package and in `core/_configurable.py`, apart from the
one table that the guard leaves unwatched.
"""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin

from alf_like._config import alf, gin_names
from alf_like._config.reader import examples_folder
from alf_like._config.statements import (
    Binding,
    Configuration,
    Macro,
    Reference,
    map_leaves,
    to_text,
)
from alf_like.core import _rules
from alf_like.core._configurable import checked_argument
from alf_like.core.errors import ConfigError, _suggest

_MACRO, _CONSTANT = "gin.macro", "gin.constant"
_sessions: list[Configuration] = []


@contextlib.contextmanager
def activated(
    configuration: Configuration, *, loaded_names_only: bool = False, scope: Sequence[str] = ()
) -> Iterator[None]:
    """Make `configuration` gin's whole state, then put back what was there before.

    A `ConfigError` about a parameter gets the file and line of its binding on the way out.
    With `loaded_names_only`, bindings that would import more of alf_like are left out.
    """
    tables = (gin.config._CONFIG, gin.config._OPERATIVE_CONFIG, gin.config._SINGLETONS)
    saved = [dict(table) for table in tables]
    searched = dict.fromkeys([*configuration.module_folders, str(examples_folder())])
    folders = [folder for folder in searched if folder not in sys.path]
    for table in tables:
        table.clear()
    sys.path.extend(folders)
    importlib.invalidate_caches()
    _sessions.append(configuration)
    try:
        with gin.unlock_config(), gin.config_scope(list(scope)):
            for module, line in configuration.imports.items():
                if not alf.is_module(module):
                    _import(module, line)
            _sessions[-1] = alf.translated(configuration)
            _apply(_sessions[-1], loaded_names_only)
            yield
    except ConfigError as error:
        raise _error_at(error.parameter and where_bound(error.parameter), error.message) from None
    finally:
        _sessions.pop()
        sys.path[:] = [entry for entry in sys.path if entry not in folders]
        for table, contents in zip(tables, saved):
            table.clear()
            table.update(contents)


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
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    bindings = (binding for binding in configuration.bindings if binding.parameter)
    return {binding.key: plain(expand_macros(binding.value, macros)) for binding in bindings}


def session() -> Configuration:
    """The active configuration, as it was written."""
    return _sessions[-1] if _sessions else Configuration()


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


def _error_at(where: str | None, message: str) -> ConfigError:
    return ConfigError(f"{where}: {message}" if where else message)


def _apply(configuration: Configuration, loaded_names_only: bool) -> None:
    macros = configuration.macros
    last = {binding.key: binding for binding in configuration.bindings}
    for binding in configuration.bindings:
        if loaded_names_only and binding.parameter and not gin_names.is_loaded(binding.name):
            continue
        if last[binding.key] is binding:
            try:
                _bind(binding, macros)
            except ConfigError as error:
                raise _error_at(binding.where, error.message) from None
    _refuse_cycles()


def _bound_for(scope: str, selector: str) -> dict[str, Any]:
    """What a call in `scope` is given, by bindings of that scope and of those around it."""
    return gin.config._get_bindings(selector, scope.split("/"))


def _refuse_cycles() -> None:
    """Gin would build `A.x = @A()` without end. A scope's own binding can break such a cycle."""
    finished: set[tuple[str, str]] = set()

    def visit(call: tuple[str, str], path: tuple[tuple[str, str], ...]) -> None:
        scope, selector = call
        if call in finished:
            return
        for parameter, value in _bound_for(*call).items():
            for reference in gin.config.iterate_references(value):
                inner = ("/".join(reference.scopes) or scope, reference.configurable.selector)
                if not reference.evaluate:
                    continue
                if inner in (*path, call):
                    key = f"{selector.rpartition('.')[2]}.{parameter}"
                    raise ConfigError(
                        f"{key} needs {to_text(_from_gin(reference))}, which needs {key} again. "
                        "Give the inner one a scope of its own, as in @inner/Name().",
                        key,
                    )
                visit(inner, (*path, call))
        finished.add(call)

    for call in list(gin.config._CONFIG):
        visit(call, ())


def _import(module: str, where: str) -> None:
    try:
        importlib.import_module(module)
    except ConfigError as error:
        raise _error_at(where, error.message) from None
    except ModuleNotFoundError as error:
        places = "on PYTHONPATH, in the working folder or beside the gin file"
        cause = f"there is no module '{error.name}' {places}"
        raise _error_at(where, f"cannot import '{module}': {cause}.") from None
    except SyntaxError as error:
        cause = f"{error.filename}:{error.lineno}: {error.msg}"
        raise _error_at(where, f"cannot import '{module}': {cause}.") from None


def _bind(binding: Binding, macros: Mapping[str, Any]) -> None:
    expanded = expand_macros(binding.value, macros)
    value = map_leaves(_to_gin, binding.value)
    if not binding.parameter:
        gin.bind_parameter((binding.key, _MACRO, "value"), value)
        return
    record = gin_names.lookup(binding.name)
    try:
        if binding.parameter == "self":
            raise ValueError
        gin.bind_parameter((binding.scope, record.selector, binding.parameter), value)
    except ValueError:
        names = gin_names.parameters(record)
        advice = _suggest(binding.parameter, names) or f" It has: {', '.join(names)}."
        raise ConfigError(
            f"{binding.name} has no parameter '{binding.parameter}' to set.{advice}"
        ) from None
    with contextlib.suppress(_KnownOnlyLater):
        target = record.wrapped
        function = target.__init__ if inspect.isclass(target) else target
        checked_argument(record.name, function, binding.parameter, map_leaves(_stand_in, expanded))


def expand_macros(value: Any, macros: Mapping[str, Any], parents: tuple[str, ...] = ()) -> Any:
    def expand(leaf: Any) -> Any:
        if not isinstance(leaf, Macro) or gin.config._CONSTANTS.matching_selectors(leaf.name):
            return leaf
        if leaf.name in parents:
            raise ConfigError(f"%{leaf.name} is defined in terms of itself.")
        if leaf.name not in macros:
            advice = _suggest(leaf.name, macros) or f" Add a line `{leaf.name} = ...`."
            raise ConfigError(f"%{leaf.name} is not defined.{advice}")
        return expand_macros(macros[leaf.name], macros, (*parents, leaf.name))

    return map_leaves(expand, value)


def _to_gin(leaf: Any) -> Any:
    if isinstance(leaf, Macro):
        return gin.config.ParserDelegate().macro(leaf.name)
    if isinstance(leaf, Reference):
        full = leaf.renamed(gin_names.lookup(leaf.name).selector)
        return gin.config.ConfigurableReference(full.scoped_name, leaf.evaluate)
    return leaf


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


def _from_gin(leaf: Any) -> Any:
    if isinstance(leaf, gin.config.ConfigurableReference):
        selector, scope = leaf.configurable.selector, "/".join(leaf.scopes)
        if selector == _CONSTANT:
            with contextlib.suppress(TypeError):
                to_text(gin.config._CONSTANTS[scope])
                return gin.config._CONSTANTS[scope]
        if selector in (_MACRO, _CONSTANT):
            return Macro(scope)
        name = gin_names.short_name(leaf.configurable)
        return Reference(f"{scope}/{name}" if scope else name, leaf.evaluate)
    record = gin.config._inverse_lookup(leaf) if callable(leaf) else None
    return leaf if record is None else Reference(gin_names.short_name(record), False)


def writable_binding(scope: str, name: str, parameter: str, value: Any) -> Binding | None:
    """The binding that gives `value`, if gin's syntax can express it."""
    try:
        binding = Binding(scope, name, parameter, map_leaves(_from_gin, value))
        to_text(binding.value)
    except TypeError:
        return None
    return binding


def _bindings(table: Mapping[tuple[str, str], Mapping[str, Any]]) -> list[Binding]:
    found = []
    for (scope, selector), values in table.items():
        for parameter, value in values.items():
            if selector == _MACRO:
                found.append(writable_binding("", scope, "", value))
            elif selector != _CONSTANT:
                name = gin_names.short_name(gin.config._REGISTRY[selector])
                found.append(writable_binding(scope, name, parameter, value))
    return sorted(filter(None, found), key=lambda b: (bool(b.parameter), b.name, b.scope, b.key))


def current_configuration() -> Configuration:
    """What the user has bound, in one canonical form however it was written or included."""
    imports = session().imports if _sessions else {i.module: "" for i in gin.config._IMPORTS}
    return Configuration(dict(imports), _bindings(gin.config._CONFIG), session().module_folders)


def operative_defaults() -> list[Binding]:
    """The values that unset parameters took, for everything that has been built."""
    defaults = {
        call: {name: value for name, value in values.items() if name not in _bound_for(*call)}
        for call, values in gin.config._OPERATIVE_CONFIG.items()
    }
    return _bindings(defaults)


def scoped_references() -> dict[int, str]:
    """The gin name behind the `id` of each class or function that a binding passes by `@name`."""
    references = gin.config.iterate_references(gin.config._CONFIG)
    return {
        id(ref.scoped_configurable_fn): "/".join([*ref.scopes, ref.configurable.selector])
        for ref in references
        if not ref.evaluate
    }


def resolve_reference(scoped_name: str) -> Any:
    return _to_gin(Reference(scoped_name, False)).scoped_configurable_fn
