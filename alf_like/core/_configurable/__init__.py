"""`configurable`: gin's decorator, with checked values and per-algorithm defaults."""

import contextlib
import contextvars
import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import gin

from alf_like.core._configurable import built
from alf_like.core._moved import PUBLIC_PATHS
from alf_like.core._tracing import is_traced, setting
from alf_like.core.checks import BadValue, checked
from alf_like.core.errors import ConfigError

_T = TypeVar("_T", bound=Callable[..., Any])

_defaults: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("defaults")
# For each configurable, its denylist, and its function or own `__init__` as the user wrote it.
declarations: dict[Any, tuple[Sequence[str], Any]] = {}


@overload
def configurable(target: _T, /) -> _T: ...
@overload
def configurable(*, denylist: Sequence[str] = ()) -> Callable[[_T], _T]: ...
def configurable(target: Any = None, /, *, denylist: Sequence[str] = ()) -> Any:
    """Let gin files bind the parameters of a class or function, except those in `denylist`.

    Values are checked against the annotations, and `1e6` becomes an integer where one is
    expected. The class or function works without gin too.
    """
    if target is None:
        return functools.partial(configurable, denylist=denylist)
    if target.__module__ in PUBLIC_PATHS:  # A gin selector begins with it.
        target.__module__ = PUBLIC_PATHS[target.__module__]
    plain = vars(target).get("__init__") if inspect.isclass(target) else target
    if inspect.isclass(target):
        target.__init__ = _checking(target.__init__, target, denylist)  # type: ignore[method-assign]
    else:
        target = _checking(target, target, denylist)
    # A notebook cell that runs again defines the same name again.
    with gin.config.interactive_mode():
        target = gin.configurable(target, denylist=list(denylist) or None)
    declarations[target] = denylist, plain
    return target


def using_defaults(defaults: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Fill the parameters, named `Configurable.parameter`, that no caller and no binding sets."""
    return setting(_defaults, {**_defaults.get({}), **defaults})


def without_defaults() -> contextlib.AbstractContextManager[None]:
    return setting(_defaults, {})


_signature_of = functools.cache(inspect.signature)


@functools.cache
def annotations_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(inspect.unwrap(function), include_extras=True)
    except (NameError, TypeError):  # They name something that exists only for type checkers.
        return {}


def checked_argument(owner: str, function: Callable[..., Any], name: str, value: Any) -> Any:
    """`value` as `function` should get it. Raises `ConfigError` if it does not fit."""
    parameter = _signature_of(function).parameters.get(name)
    if parameter is None or value is parameter.default:
        return value
    try:
        return checked(value, annotations_of(function).get(name))
    except BadValue as problem:
        raise ConfigError(f"{owner}.{name} {problem}", f"{owner}.{name}") from None


def _checking(
    function: Callable[..., Any], target: Any, denylist: Sequence[str]
) -> Callable[..., Any]:
    signature = inspect.signature(function)
    owner, selector = target.__name__, f"{target.__module__}.{target.__name__}"
    is_class = inspect.isclass(target)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind_partial(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{owner}() {error}") from None
        given, defaults = bound.arguments, _defaults.get({})
        named = set(given)
        for name, parameter in signature.parameters.items():
            key = f"{owner}.{name}"
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if name in given:
                if name in annotations_of(function):
                    given[name] = checked_argument(owner, function, name, given[name])
            elif key in defaults:
                given[name] = defaults[key]
                # Gin is told the value that the parameter really took, for `configured.gin`.
                this_call = (gin.current_scope_str(), selector)
                gin.config._OPERATIVE_CONFIG.setdefault(this_call, {})[name] = defaults[key]
            elif parameter.default is parameter.empty and name in denylist:
                raise ConfigError(
                    f"{owner} gets its `{name}` from the code that builds it. In gin, write "
                    f"@{owner} without parentheses."
                )
            elif parameter.default is parameter.empty:
                remedy = f"Add a line `{key} = ...`."
                if name.endswith("spec") or name == "env":
                    remedy = f"To pass the class, write @{owner} without parentheses."
                raise ConfigError(f"{key} is not set. {remedy}", key)
        result = function(*bound.args, **bound.kwargs)
        if hasattr(target, "_defaulted"):  # It asks which arguments came from `using_defaults`.
            args[0]._defaulted |= given.keys() - named
        if is_class and not defaults and not is_traced():
            built.remember(function, args, kwargs)
        return result

    call.__signature__ = signature  # type: ignore[attr-defined]  # gin does not unwrap
    return call


def named_function(function: _T, module: str | None = None) -> _T:
    """Let gin files pass a function as `@name`, bare, so that calling it costs nothing extra."""
    module = module or function.__module__
    gin.external_configurable(function, module=module)
    selector = f"{module}.{function.__name__}"
    gin.config._REGISTRY[selector] = gin.config._REGISTRY[selector]._replace(wrapper=function)
    return function
