"""Turns what a user gives from Python into bindings, so that a run records it as it does gin's."""

import dataclasses
import functools
import inspect
import math
import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alf_like._config import gin_names, imported
from alf_like._config.binding import SPREAD
from alf_like._config.descriptions import Describer
from alf_like._config.references import check_name, check_object
from alf_like._config.statements import (
    IN_PYTHON,
    UNNAMED,
    Binding,
    Configuration,
    Given,
    Reference,
)
from alf_like.core._configurable import built
from alf_like.core.errors import ConfigError

_CALLBACKS = "TrainerConfig.callbacks"
_DEEPEST = 10
_MOST_ITEMS = 1000  # A longer list is data, and is recorded by a digest.


def configuration_of(values: Mapping[str, Any], root_dir: object = None) -> Configuration:
    """`values` has the objects by their keys, such as `TrainerConfig.algorithm_ctor`."""
    settings = {key.removeprefix("TrainerConfig."): value for key, value in values.items()}
    recorder = _Recorder(Describer(settings | {"root_dir": root_dir}))
    for key, value in values.items():
        name, _, parameter = key.rpartition(".")
        recorder.bind(name, parameter, value)
    return dataclasses.replace(recorder.result, code=recorder.describe.digests)


def edited_classes(bindings: Sequence[Binding], digests: Mapping[str, str], seed: int) -> list[str]:
    """The script's classes that the active `bindings` name, and that are not as they were."""
    describe = Describer({"random_seed": seed})
    for binding in bindings:
        for name in filter(gin_names.is_of_script, set(binding.names) - {UNNAMED}):
            describe(gin_names.lookup(name).wrapped)
        for description in binding.descriptions:
            describe(gin_names.object_of(description))
    return [name for name, now in describe.digests.items() if digests.get(name, now) != now]


def _check(record: Any, parameter: str, value: Any) -> None:
    check_name(record.name, parameter, record)
    try:
        check_object(record, parameter, value)
    except ConfigError as error:  # Its message spells values as gin does.
        raise ConfigError(error.message.replace("@", "")) from None


class _Recorder:
    def __init__(self, describe: Describer) -> None:
        self.result, self.describe = Configuration(module_folders=[os.getcwd()]), describe
        self._instances: list[Any] = []
        self._is_callback = False

    def bind(self, name: str, parameter: str, value: Any) -> None:
        key = f"{name}.{parameter}"
        _check(self._record(name), parameter, value)
        if key in SPREAD and type(value) is functools.partial and self._spread(value):
            value = value.func
        self._instances, self._is_callback = [], key == _CALLBACKS
        statement = self._statement(value, 0)
        given: Given | None = Given(value, tuple(self._instances))
        if key in SPREAD and isinstance(statement, Reference) and not statement.evaluate:
            given = None  # By its name it takes the bindings of its arguments.
        self.result.bindings.append(Binding("", name, parameter, statement, IN_PYTHON, given))

    def _spread(self, partial: functools.partial[Any]) -> bool:
        args, kwargs = built.by_name(partial.func, partial.args, partial.keywords)
        if args or (name := self._name(partial.func)) is None:
            return False
        for parameter, value in kwargs.items():
            self.bind(name, parameter, value)
        return True

    def _record(self, name: str) -> Any:
        with gin_names.knowing(self.result.objects):
            return gin_names.lookup(name)

    def _statement(self, value: Any, depth: int) -> Any:
        def inner(item: Any) -> Any:
            return self._statement(item, depth + 1)

        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        kind = type(value)
        if (
            value is None
            or kind in (bool, int, str, bytes)
            or (kind is float and not math.isnan(value))
        ):
            return value
        if depth < _DEEPEST:
            if kind in (list, tuple) and len(value) <= _MOST_ITEMS:
                return kind(map(inner, value))
            if (
                kind is dict
                and len(value) <= _MOST_ITEMS
                and all(type(k) in (str, int) for k in value)
            ):
                return {key: inner(item) for key, item in value.items()}
            if call := self._call_of(value):
                function, args, kwargs = call
                if name := self._name(function):
                    for key in kwargs if kind is functools.partial else ():
                        _check(self._record(name), key, kwargs[key])
                    named = [(key, inner(kwargs[key])) for key in sorted(kwargs)]
                    reference = Reference(name, True, (*(("", inner(a)) for a in args), *named))
                    if kind is not functools.partial and _has_our_constructor(kind):
                        self._instances.append(value)
                    return reference.deferred() if kind is functools.partial else reference
        if name := self._name(value):
            return Reference(name, False)
        return self._unnamed(value)

    def _call_of(self, value: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
        """The class or function, and the arguments, from which `value` can be made again."""
        if type(value) is functools.partial:
            return value.func, *built.by_name(value.func, value.args, value.keywords)
        if isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None:
            return None
        if arguments := built.arguments_of(value):
            return type(value), *arguments
        if type(value).__module__ == "torch.nn.modules.activation":  # It keeps its arguments.
            names = inspect.signature(type(value)).parameters.keys() & vars(value).keys()
            return type(value), (), {name: getattr(value, name) for name in names}
        if dataclasses.is_dataclass(value) and not inspect.isclass(value) and not self._is_callback:
            fields = (field.name for field in dataclasses.fields(value) if field.init)
            return type(value), (), {name: getattr(value, name) for name in fields}
        return None

    def _name(self, value: Any) -> str | None:
        """A script's plain function has none, since the settings in it would go unrecorded."""
        if not (inspect.isclass(value) or inspect.isroutine(value)) or inspect.ismethod(value):
            return None
        path = imported.path_of(value) or f"__local__.{value.__name__}"
        is_own = imported.is_of_script(value)
        if is_own and not imported.is_decorated(value) and not inspect.isclass(value):
            return None
        record = imported.record_of(value, path)
        name = gin_names.short_name(record)
        if gin_names.is_built_in(record.selector):
            return name
        if not is_own:
            self._note_module(value.__module__, imported.is_decorated(value))
        elif self.result.objects.setdefault(name, value) is not value:
            return None  # Another class has this name.
        elif not self._is_callback:
            self.describe(value)
        return name

    def _note_module(self, name: str, must_import: bool) -> None:
        if must_import:
            self.result.imports[name] = ""
        top = sys.modules.get(name.partition(".")[0])
        places = getattr(top, "__path__", None) or [getattr(top, "__file__", None)]
        libraries = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
        for folder in (Path(place).resolve().parent for place in places if place):
            is_installed = any(folder.is_relative_to(Path(path).resolve()) for path in libraries)
            if not is_installed and str(folder) not in self.result.module_folders:
                self.result.module_folders.append(str(folder))

    def _unnamed(self, value: Any) -> Reference:
        text = first = self.describe.callback(value) if self._is_callback else self.describe(value)
        count = 1
        while self.result.objects.setdefault(f"@{text}", value) is not value:
            count += 1
            text = f"{first} ({count})"
        return Reference(UNNAMED, True, (("", text),))


def _has_our_constructor(kind: Any) -> bool:
    return getattr(inspect.unwrap(kind.__init__), "__module__", "").startswith("alf_like.")
