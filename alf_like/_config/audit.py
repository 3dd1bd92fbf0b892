"""Finds the bindings that have no effect, once everything has been built."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from alf_like._config import code, gin_names, gin_session
from alf_like._config.binding import expand_macros
from alf_like._config.statements import Binding, Macro, Reference, leaves, references
from alf_like.core.errors import ConfigError, _suggest

# No class builds these by itself, so swapping a class cannot be why they are unused.
_ONLY_BY_REFERENCE = ("alf_like.data.transformers", "alf_like.data.reward_noise", "alf_like.core")


def _reaches(binding_scope: str, call_scope: str) -> bool:
    return not binding_scope or f"{call_scope}/".startswith(f"{binding_scope}/")


class Verdict(enum.Enum):
    MISTAKE = enum.auto()
    IDLE = enum.auto()  # Without effect, for a good reason.
    NOT_YET = enum.auto()  # Code that runs later may still use it.


@dataclasses.dataclass(frozen=True)
class Finding:
    binding: Binding
    key: str  # As `current_configuration` writes it.
    verdict: Verdict
    reason: str

    def __str__(self) -> str:
        return f"{self.binding.where}: {self.reason}"


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    binding: Binding
    position: int
    record: Any

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.binding.scope, self.record.selector, self.binding.parameter

    @property
    def key(self) -> str:
        return dataclasses.replace(self.binding, name=gin_names.short_name(self.record)).key


class _Audit:
    def __init__(self, bindings: list[Binding], switched_off: Callable[[str], str | None]) -> None:
        self._switched_off = switched_off
        self._bindings = bindings
        self._macros = {b.key: b for b in bindings if not b.parameter}
        entries = [
            _Entry(binding, position, gin_names.lookup(binding.name))
            for position, binding in enumerate(bindings)
            if binding.parameter and gin_names.is_loaded(binding.name)
        ]
        self._final = {entry.identity: entry for entry in entries}
        self._replaced = [entry for entry in entries if self._final[entry.identity] is not entry]
        self._calls = gin_session.calls()
        self._effective = {
            self._winner(scope, selector, parameter)
            for (scope, selector), parameters in self._calls.items()
            for parameter in parameters
        }
        self._passed = self._reached_from([e.binding.value for e in self._effective if e])

    def _winner(self, scope: str, selector: str, parameter: str) -> _Entry | None:
        """The binding that a call in `scope` gets: that of the longest scope around it."""
        parts = scope.split("/") if scope else []
        scopes = ("/".join(parts[:length]) for length in range(len(parts), -1, -1))
        return next(filter(None, (self._final.get((s, selector, parameter)) for s in scopes)), None)

    def _references(self, value: Any) -> list[Reference]:
        try:
            return references(expand_macros(value, gin_session.session().macros))
        except ConfigError:  # A binding that was replaced may name a macro that is not defined.
            return references(value)

    def _reached_from(self, values: list[Any]) -> set[_Entry]:
        """The bindings that would configure what `values` refer to, and so on from those."""
        reached: set[_Entry] = set()
        while values:
            for reference in self._references(values.pop()):
                if not gin_names.is_loaded(reference.name):
                    continue
                scope, selector = reference.scope, gin_names.lookup(reference.name).selector
                for entry in set(self._final.values()) - reached:
                    is_its_own = entry.record.selector == selector
                    is_in_its_scope = bool(scope) and _reaches(scope, entry.binding.scope)
                    if is_in_its_scope or (is_its_own and _reaches(entry.binding.scope, scope)):
                        reached.add(entry)
                        values.append(entry.binding.value)
        return reached

    def findings(self) -> list[Finding]:
        found = list(self._unused_macros())
        unused = [entry for entry in self._final.values() if entry not in self._effective]
        verdicts = {entry: self._judge(entry) for entry in unused}
        # What only an unused binding refers to shares its fate, and needs no message of its own.
        for verdict in (Verdict.NOT_YET, Verdict.IDLE):
            roots = [e.binding.value for e, (v, _) in verdicts.items() if v is verdict]
            if verdict is Verdict.IDLE:
                roots += [entry.binding.value for entry in self._replaced]
                roots += [b.value for b in self._bindings if self._macros.get(b.key, b) is not b]
            for entry in self._reached_from(roots) & verdicts.keys():
                if verdicts[entry][0] is Verdict.MISTAKE:
                    reason = f"{entry.binding.key} has no effect: what referred to it is not used."
                    verdicts[entry] = verdict, reason
        for entry in self._final.values():
            if entry in verdicts:
                found.append(Finding(entry.binding, entry.key, *verdicts[entry]))
            elif why := self._switched_off(entry.key):
                reason = f"{entry.key} has no effect: {why}."
                found.append(Finding(entry.binding, "", Verdict.IDLE, reason))
        return found

    def _unused_macros(self) -> Iterator[Finding]:
        found = (leaf for binding in self._bindings for leaf in leaves(binding.value))
        used = {leaf.name for leaf in found if isinstance(leaf, Macro)}
        used |= {scope for scope, selector in self._calls if selector == "gin.macro"}
        parameters = {
            f"{gin_names.lookup(selector).name}.{parameter}"
            for (_, selector), names in self._calls.items()
            for parameter in names
            if not selector.startswith("gin.")
        }
        for name, binding in self._macros.items():
            if name in used:
                continue
            bare = name.rpartition("/")[2]
            exact = sorted(key for key in parameters if key.endswith(f".{bare}"))
            advice = f" Did you mean '{exact[0]}'?" if exact else _suggest(name, used | parameters)
            reason = (
                f"'{name}' has no dot, so it defines a macro, and nothing uses %{name}.{advice}"
            )
            yield Finding(binding, name, Verdict.MISTAKE, reason)

    def _judge(self, entry: _Entry) -> tuple[Verdict, str]:
        binding, selector = entry.binding, entry.record.selector
        no_effect = f"{binding.key} has no effect"
        if why := self._switched_off(entry.key):
            return Verdict.IDLE, f"{no_effect}: {why}."
        scopes = [scope for scope, called in self._calls if called == selector]
        if not binding.scope and (later := self._later_choice_of_class(entry)):
            return Verdict.IDLE, f"{no_effect}, now that {later.where} sets {later}."
        if reached := [scope for scope in scopes if _reaches(binding.scope, scope)]:
            return self._judge_overridden(entry, reached)
        is_users = not selector.startswith("alf_like.")
        is_function = not inspect.isclass(entry.record.wrapped)
        known_scopes = {scope for scope, called in self._calls if scope and called != "gin.macro"}
        is_known = any(_reaches(binding.scope, scope) for scope in known_scopes)
        is_called_later = (is_users and is_function) or self._is_in_users_code(entry.record)
        may_come = entry in self._passed or (is_called_later and not scopes)
        if binding.scope and not is_known and not may_come:
            advice = (
                _suggest(binding.scope, filter(None, scopes))
                or _suggest(binding.scope, known_scopes)
                or f" Remove the scope, or pass @{binding.scope}/{binding.name}."
            )
            reason = f"nothing uses the scope '{binding.scope}' in {binding.key}.{advice}"
            return Verdict.MISTAKE, reason
        never = f"{no_effect}: {binding.name} is never "
        if (entry in self._passed and (is_users or is_function)) or is_called_later:
            return Verdict.NOT_YET, f"{never}called."
        if scopes:
            places = " and ".join(f"'{scope}/'" if scope else "without a scope" for scope in scopes)
            return Verdict.MISTAKE, f"{never}built in that scope, only {places}."
        for _, called in self._calls:
            if called.startswith("alf_like.") and called.endswith(f".{entry.record.name}"):
                built_in = gin_names.short_name(gin_names.lookup(called))
                advice = f"Write {built_in} for that, or pass @{binding.name} to what needs yours."
                return Verdict.MISTAKE, f"{never}built, only the built-in of that name. {advice}"
        built = {
            gin_names.lookup(called).name
            for (_, called), parameters in self._calls.items()
            if binding.parameter in parameters
        }
        advice = f" Pass @{binding.name} to what needs it."
        if built:
            advice = _suggest(binding.name, built) or f" Did you mean '{min(built)}'?"
        return Verdict.MISTAKE, f"{never}built.{advice}"

    def _is_in_users_code(self, record: Any) -> bool:
        """Whether the user's code names the class where it may build it after the start."""
        is_users = not record.selector.startswith("alf_like.")
        used = [gin_names.lookup(selector).wrapped for _, selector in self._calls]
        used += [entry.record.wrapped for entry in self._final.values()]
        modules = {*gin_session.session().imports, *(getattr(u, "__module__", "") for u in used)}
        own = (m for m in modules if m and m.partition(".")[0] not in ("alf_like", "gin", "torch"))
        return any(
            record.name in (word for kind, word in code.words_of(function) if kind != "constant")
            for module in own
            for owner, function in code.functions_in(module)
            if owner is not record.wrapped and (is_users or function.__name__ != "__init__")
        )

    def _later_choice_of_class(self, entry: _Entry) -> Binding | None:
        """A later binding that swaps one class for another, and so leaves its parts behind."""
        if entry.record.selector.startswith(_ONLY_BY_REFERENCE):
            return None
        is_built = any(called == entry.record.selector for _, called in self._calls)
        for new in () if is_built else self._final.values():
            declared = gin_names.parameters(new.record).get(new.binding.parameter)
            if (
                declared
                and declared.default is entry.record.wrapped
                and new.position > entry.position
            ):
                return new.binding
        for old in self._replaced:
            new = self._final[old.identity]
            names = (r.name for r in self._references(old.binding.value) if not r.evaluate)
            targets = [gin_names.lookup(n).wrapped for n in names if gin_names.is_loaded(n)]
            is_swapped = new.position > entry.position and new.binding.value != old.binding.value
            if is_swapped and any(map(inspect.isclass, targets)):
                return new.binding
        return None

    def _judge_overridden(self, entry: _Entry, scopes: list[str]) -> tuple[Verdict, str]:
        _, selector, parameter = entry.identity
        winners = [
            winner
            for scope in scopes
            if parameter in self._calls[scope, selector]
            and (winner := self._winner(scope, selector, parameter))
        ]
        start = f"{entry.binding.key} has no effect: "
        if not winners and (inline := giving_argument(self._bindings, entry.binding)):
            is_later = self._bindings.index(inline) > entry.position
            reason = f"`{inline}` wins over it. Set {parameter} there."
            return Verdict.IDLE if is_later else Verdict.MISTAKE, start + reason
        if not winners:
            reason = f"the code that calls {entry.binding.name} passes `{parameter}` itself."
            return Verdict.MISTAKE, f"{start}{reason} {self._advice_for_passed(entry)}"
        keys = ", ".join(sorted({winner.binding.key for winner in winners}))
        is_fallback = any(winner.position > entry.position for winner in winners)
        verdict = Verdict.IDLE if is_fallback else Verdict.MISTAKE
        return verdict, f"{start}scoped bindings win over it. Set those instead: {keys}."

    def _advice_for_passed(self, entry: _Entry) -> str:
        """A subclass passes all that it takes to its base class."""
        base, parameter = entry.record.wrapped, entry.binding.parameter
        for (_, called), parameters in self._calls.items():
            record = gin_names.lookup(called) if called != entry.record.selector else None
            if record and inspect.isclass(base) and base in getattr(record.wrapped, "__mro__", ()):
                own = (
                    f"Set {record.name}.{parameter}, or pass" if parameter in parameters else "Pass"
                )
                return f"{own} @{entry.record.name} in place of {record.name}, which is in use."
        return "Set it where that code takes it from."


def giving_argument(bindings: list[Binding], other: Binding) -> Binding | None:
    """The last of `bindings` with `@Name(parameter=...)`, where `other` sets `Name.parameter`."""
    selector = gin_names.lookup(other.name).selector if other.parameter else None
    for binding in reversed(bindings):
        for call in map(Reference.called, references(binding.value)):
            is_given = other.parameter in dict(call.arguments) and gin_names.is_loaded(call.name)
            if is_given and gin_names.lookup(call.name).selector == selector:
                return binding
    return None


def audit(switched_off: Callable[[str], str | None]) -> list[Finding]:
    """What is wrong with the bindings of the active configuration.

    `switched_off` takes a binding's key, and says why its feature is not in use, if it is not.
    """
    return _Audit(gin_session.session().bindings, switched_off).findings()
