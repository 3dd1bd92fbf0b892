"""Checks statements, and writes them into gin's tables."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gin

from alf_like._config import gin_names, imported
from alf_like._config.references import (
    MACRO,
    FromPython,
    check_arguments,
    check_value,
    from_gin,
    no_such_parameter,
    to_gin,
    with_partials,
)
from alf_like._config.statements import (
    IN_PYTHON,
    Binding,
    Configuration,
    Macro,
    Reference,
    map_leaves,
    references,
    to_text,
)
from alf_like.core.errors import ConfigError, _suggest

# A partial here is recorded as if each of its arguments were a line of a gin file.
SPREAD = ("TrainerConfig.algorithm_ctor", "TrainerConfig.data_ctor")


def error_at(where: str | None, message: str) -> ConfigError:
    return ConfigError(f"{where}: {message}" if where and where != IN_PYTHON else message)


@contextlib.contextmanager
def _blaming(binding: Binding) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise error_at(binding.where, error.message) from None


def with_calls_spread(bindings: list[Binding]) -> list[Binding]:
    """With partials made, and those of `SPREAD` turned into a binding for each argument."""
    last = {binding.key: binding for binding in bindings}
    bound = {
        (gin_names.lookup(b.name).selector, b.parameter)
        for b in bindings
        if b.parameter and gin_names.exists(b.name)
    }
    result = []
    for binding in bindings:
        if binding.given or last[binding.key] is not binding:
            result.append(binding)
            continue
        with _blaming(binding):
            value = with_partials(binding.value, binding.parameter, bound)
        call = value.called() if binding.key in SPREAD and isinstance(value, Reference) else value
        if call is not value and all(name for name, _ in call.arguments):
            result += [
                Binding(call.scope, call.name, n, v, binding.where) for n, v in call.arguments
            ]
            value = Reference(call.scoped_name, False)
        result.append(dataclasses.replace(binding, value=value))
    return result


def bind_all(configuration: Configuration) -> None:
    macros = configuration.macros
    last = {binding.key: binding for binding in configuration.bindings}
    final = [binding for binding in configuration.bindings if last[binding.key] is binding]
    for binding in (binding for binding in final if binding.parameter):
        with _blaming(binding):
            imported.accept_bindings(gin_names.lookup(binding.name))
    for binding in final:
        with _blaming(binding):
            _bind(binding, macros)
    _refuse_cycles()


def implied_imports(configuration: Configuration) -> dict[str, str]:
    """`@module.Name` needs no import, but a run records a configurable by its name alone."""
    names = [name for binding in configuration.bindings for name in binding.names]
    found = {}
    for name in (name for name in names if "." in name and gin_names.is_loaded(name)):
        module, selector = name.rpartition(".")[0], gin_names.lookup(name).selector
        is_users = not gin_names.is_built_in(selector) and not imported.written_path(selector)
        if is_users and module in sys.modules and module != "__main__":
            found[module] = ""
    return found | configuration.imports


def bound_for(scope: str, selector: str) -> dict[str, Any]:
    """What a call in `scope` is given, by bindings of that scope and of those around it."""
    return gin.config._get_bindings(selector, scope.split("/"))


def _refuse_cycles() -> None:
    """Gin would build `A.x = @A()` without end. A scope's own binding can break such a cycle."""
    finished: set[tuple[str, str]] = set()

    def visit(call: tuple[str, str], path: tuple[tuple[str, str], ...]) -> None:
        scope, selector = call
        if call in finished:
            return
        for parameter, value in bound_for(*call).items():
            for reference in gin.config.iterate_references(value):
                inner = ("/".join(reference.scopes) or scope, reference.configurable.selector)
                if not reference.evaluate:
                    continue
                if inner in (*path, call):
                    key = f"{selector.rpartition('.')[2]}.{parameter}"
                    raise ConfigError(
                        f"{key} needs {to_text(from_gin(reference))}, which needs {key} again. "
                        "Give the inner one a scope of its own, as in @inner/Name().",
                        key,
                    )
                visit(inner, (*path, call))
        finished.add(call)

    for call in list(gin.config._CONFIG):
        visit(call, ())


def import_module(module: str, where: str) -> None:
    try:
        importlib.import_module(module)
    except ConfigError as error:
        raise error_at(where, error.message) from None
    except ModuleNotFoundError as error:
        places = "on PYTHONPATH, in the working folder or beside the gin file"
        cause = f"there is no module '{error.name}' {places}"
        raise error_at(where, f"cannot import '{module}': {cause}.") from None
    except SyntaxError as error:
        cause = f"{error.filename}:{error.lineno}: {error.msg}"
        raise error_at(where, f"cannot import '{module}': {cause}.") from None


def _bind(binding: Binding, macros: Mapping[str, Any]) -> None:
    expanded = expand_macros(binding.value, macros)
    value = FromPython(binding) if binding.given else map_leaves(to_gin, binding.value)
    for reference in () if binding.given else references(expanded):
        if reference.arguments:
            check_arguments(reference)
    if not binding.parameter:
        gin.bind_parameter((binding.key, MACRO, "value"), value)
        return
    record = gin_names.lookup(binding.name)
    try:
        if binding.parameter == "self":
            raise ValueError
        gin.bind_parameter((binding.scope, record.selector, binding.parameter), value)
    except ValueError:
        raise no_such_parameter(binding.name, binding.parameter, record) from None
    if not binding.given:
        check_value(record, binding.parameter, expanded)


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
