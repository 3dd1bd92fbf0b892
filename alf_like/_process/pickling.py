"""Takes an object to another process, together with the gin bindings that it may call on.

What a script or a notebook defines cannot be imported there, so cloudpickle sends its code.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import gymnasium

from alf_like._config import gin_names, gin_session, imported
from alf_like._config.statements import Binding, Configuration, references
from alf_like.core import _rules
from alf_like.core._configurable import configurable, declarations


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends a script's configurable bare, for the receiver to decorate.

    Attributes:
        names: What gin has passed as `@name` goes by that name, which keeps scope and bindings.
        used: Those of them that it has sent, without their scopes.
        met: The `id` of each class and function that it has sent.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        if (script := sys.modules["__main__"]).__name__ == imported.SPAWNED_SCRIPT:
            cloudpickle.register_pickle_by_value(script)
        self.names: dict[int, str] = {}
        self.used: set[str] = set()
        self.met: set[int] = set()

    def persistent_id(self, value: Any) -> str | None:
        if (name := self.names.get(id(value))) is not None:
            self.used.add(bare := name.rpartition("/")[2])
            self.met.add(id(_target(bare)))
        return name

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        self.met.add(id(value))
        if value not in declarations:
            return reduced
        denylist, plain = declarations[value]
        if not inspect.isclass(value):
            return functools.partial(configurable, denylist=denylist), (plain,)
        make, arguments, (members, slots), *rest, set_state = reduced
        members = {name: member for name, member in members.items() if name != "__init__"}
        members |= {"__init__": plain} if plain else {}
        return (
            make,
            arguments,
            (members, slots),
            *rest,
            functools.partial(_set, set_state, denylist),
        )


def _set(set_state: Callable[..., Any], denylist: Sequence[str], kind: type, state: Any) -> None:
    set_state(kind, state)
    configurable(denylist=denylist)(kind)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return gin_session.resolve_reference(name)


def _target(name: str) -> Any:
    return gin_names.lookup(name).wrapped


def _names_in(bindings: Sequence[Binding]) -> set[str]:
    names = {binding.name for binding in bindings if binding.parameter}
    return names | {each.name for each in references([b.value for b in bindings if not b.given])}


def _modules_of(names: set[str]) -> list[str]:
    """Where our wrappers and the user's configurables are defined. Neither needs a gin import."""
    modules = {getattr(_target(name), "__module__", None) for name in names}
    ours = ("alf_like", "torch", "__main__")
    return sorted(
        module
        for module in filter(None, modules)
        if module.startswith("alf_like.environments.") or module.split(".")[0] not in ours
    )


def _registered_by_script() -> dict[str, Any]:
    """Gymnasium's entries for the environments that the script defines."""
    found = {}
    for name, spec in gymnasium.registry.items():
        module, _, attribute = str(spec.entry_point).partition(":")
        entry_point = (
            getattr(sys.modules[module], attribute, None)
            if module == "__main__"
            else spec.entry_point
        )
        if getattr(entry_point, "__module__", None) in ("__main__", imported.SPAWNED_SCRIPT):
            found[name] = dataclasses.replace(spec, entry_point=entry_point)
    return found


def is_for_environments(binding: Binding) -> bool:
    """Whether a worker may need it. It gets the environment's own arguments with the factory."""
    is_ours = binding.parameter and gin_names.lookup(binding.name).selector.startswith("alf_like.")
    return not binding.given and not (
        is_ours and any(map(gin_names.is_of_script, _names_in([binding])))
    )


def is_for_acting(binding: Binding) -> bool:
    """Not the trainer's own, so that its callbacks are no obstacle."""
    return binding.name != "TrainerConfig"


def _part_for(value: Any, wanted: Callable[[Binding], bool]) -> Configuration:
    """It leaves out the script's classes and functions to which nothing leads."""
    whole, scout = gin_session.current_configuration(), _Pickler(io.BytesIO())
    scout.names = gin_session.scoped_references()
    scout.dump(value)
    kept: list[Binding] = []

    def is_next(binding: Binding) -> bool:
        is_own = binding.parameter and gin_names.is_of_script(binding.name)
        is_reached = not is_own or id(_target(binding.name)) in scout.met
        return is_reached and binding not in kept and wanted(binding)

    while new := list(filter(is_next, whole.bindings)):
        kept += new
        scout.dump((new, list(map(_target, filter(gin_names.is_of_script, _names_in(new))))))
    objects = {name: _target(name) for name in scout.used if gin_names.is_of_script(name)}
    return dataclasses.replace(whole, bindings=kept, objects=objects)


@dataclasses.dataclass
class Pickled:
    """`data` is two pickles: the configuration, and then the object."""

    scope: Sequence[str]
    folders: Sequence[str]
    modules: Sequence[str]
    data: bytes
    rules: int = dataclasses.field(default_factory=_rules.version)

    @classmethod
    def of(
        cls,
        value: Any,
        modules: Sequence[str] = (),
        wanted: Callable[[Binding], bool] | None = None,
    ) -> Pickled:
        """Raises `TypeError` or `pickle.PicklingError` for what cannot be sent."""
        configuration = _part_for(value, wanted) if wanted else gin_session.current_configuration()
        names = _names_in(configuration.bindings)
        own = {name: _target(name) for name in names if gin_names.is_of_script(name)}
        configuration = dataclasses.replace(configuration, objects=configuration.objects | own)
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump((configuration, _registered_by_script()))
        pickler.names = gin_session.scoped_references()
        pickler.dump(value)
        modules = [*modules, *_modules_of({*names, *pickler.used} - own.keys())]
        return cls(gin_session.scope(), configuration.module_folders, modules, file.getvalue())

    @contextlib.contextmanager
    def activated(self, loaded_names_only: bool = False) -> Iterator[None]:
        # First, so that their bindings are not skipped, and torch is seeded if they load it.
        for module in self.modules:
            with contextlib.suppress(ImportError):  # If it is needed, that is reported.
                importlib.import_module(module)
        self._unpickler = _Unpickler(io.BytesIO(self.data))
        configuration, environments = self._unpickler.load()
        gymnasium.registry.update(environments)
        with (
            _rules.following(self.rules),
            gin_session.activated(
                configuration, loaded_names_only=loaded_names_only, scope=self.scope
            ),
        ):
            yield

    def content(self) -> Any:
        """Call it once, within `activated`."""
        return self._unpickler.load()
