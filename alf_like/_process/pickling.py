"""Takes an object to another process, together with the gin bindings that it may call on."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle

from alf_like._config import gin_names, gin_session
from alf_like._config.statements import Configuration, references
from alf_like.core import _rules


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends what gin passed as `@name` by that name, which keeps its scope and bindings."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._names = gin_session.scoped_references()
        self.used: list[str] = []

    def persistent_id(self, value: Any) -> str | None:
        if (name := self._names.get(id(value))) is not None:
            self.used.append(name)
        return name


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return gin_session.resolve_reference(name)


def _bound_modules(configuration: Configuration) -> list[str]:
    """Where our wrappers and the user's configurables are defined. Neither needs a gin import."""
    names = {binding.name for binding in configuration.bindings if binding.parameter}
    names |= {name.rpartition("/")[2] for name in gin_session.scoped_references().values()}
    modules = {getattr(gin_names.lookup(name).wrapped, "__module__", None) for name in names}
    ours = ("alf_like", "torch", "__main__")
    return sorted(
        module
        for module in filter(None, modules)
        if module.startswith("alf_like.environments.") or module.split(".")[0] not in ours
    )


def _is_of_script(name: str) -> bool:
    return gin_names.lookup(name.rpartition("/")[2]).wrapped.__module__ == "__main__"


@dataclasses.dataclass(frozen=True)
class Pickled:
    """An object as `data`, which refers to the configurables in `names` by those names."""

    configuration: Configuration
    scope: Sequence[str]
    modules: Sequence[str]
    data: bytes
    names: Sequence[str]
    rules: int = dataclasses.field(default_factory=_rules.version)

    @classmethod
    def of(cls, value: Any, modules: Sequence[str] = ()) -> Pickled:
        """Raises `TypeError` or `pickle.PicklingError` for what cannot be sent."""
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(value)
        configuration = gin_session.current_configuration()
        modules = [*modules, *_bound_modules(configuration)]
        return cls(configuration, gin_session.scope(), modules, file.getvalue(), pickler.used)

    def for_acting(self) -> Pickled:
        """Without the trainer's own bindings, so that a script's callbacks are no obstacle.

        Raises `pickle.PicklingError` if something else of the script's is still needed.
        """
        kept = [
            binding
            for binding in self.configuration.bindings
            if binding.name != "TrainerConfig"
            and not (binding.parameter and _is_of_script(binding.name))
        ]
        names = [each.scoped_name for each in references([binding.value for binding in kept])]
        for name in filter(_is_of_script, (*names, *self.names)):
            raise pickle.PicklingError(f"@{name} is defined in the script or notebook itself")
        configuration = dataclasses.replace(self.configuration, bindings=kept)
        return dataclasses.replace(self, configuration=configuration)

    @contextlib.contextmanager
    def activated(self, loaded_names_only: bool = False) -> Iterator[None]:
        # First, so that their bindings are not skipped, and torch is seeded if they load it.
        for module in self.modules:
            with contextlib.suppress(ImportError):  # If it is needed, that is reported.
                importlib.import_module(module)
        with (
            _rules.following(self.rules),
            gin_session.activated(
                self.configuration, loaded_names_only=loaded_names_only, scope=self.scope
            ),
        ):
            yield

    def content(self) -> Any:
        """Call it within `activated`."""
        return _Unpickler(io.BytesIO(self.data)).load()
