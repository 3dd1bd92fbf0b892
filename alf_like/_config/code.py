"""What a user's function names, reads and writes, as far as its bytecode shows."""

import argparse
import copy
import dataclasses
import dis
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from alf_like._config import imported

_KINDS = {
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST", "KW_NAMES"], "constant"),
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"], "variable"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD"], "attribute"),
    **dict.fromkeys(["BINARY_OP", "COMPARE_OP"], "operator"),
}
_FILLING = ("append", "add", "extend", "update", "setdefault", "pop", "clear")
_RECORDS = (list, dict, argparse.Namespace, types.SimpleNamespace)


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            yield from _steps(step.argval)
        elif step.opname == "KW_NAMES":  # Python 3.11 does not look its value up.
            yield step._replace(argval=code.co_consts[step.arg or 0])
        else:
            yield step


def words_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The kind and the value of each, without most of what differs between Python's versions."""
    for step in _steps(function.__code__):
        kind = _KINDS.get(step.opname)
        if kind == "operator" and step.argrepr != "[]":
            yield kind, step.argrepr.removeprefix("bool(").removesuffix(")")
        elif kind and kind != "operator" and step.argval is not None:
            yield kind, step.argval
        elif step.opname.startswith(("LOAD_FAST", "CALL")):
            yield "unknown", None  # What follows does not belong to the word before.


def written_by(functions: Iterable[types.FunctionType]) -> set[str]:
    """The variables that are assigned or filled, and after a dot each such attribute."""
    names, starts = set(), {}
    steps = [step for function in functions for step in _steps(function.__code__)]
    for earlier, step in itertools.pairwise([*steps[:1], *steps]):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if _KINDS.get(step.opname) == "variable":
            starts[start] = step.argval
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            names.add(step.argval)
        elif step.opname in ("STORE_ATTR", "STORE_SUBSCR"):  # `counts[key] += 1` writes `counts`.
            names |= {starts.get(start), f".{step.argval}"}
        elif _KINDS.get(step.opname) == "attribute" and step.argval in _FILLING:
            names |= {starts.get(start), f".{earlier.argval}"}
    return names


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def defaults_of(function: types.FunctionType) -> dict[str, Any]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    return {name: p.default for name, p in parameters.items() if p.default is not p.empty}


def functions_of(kind: type) -> Iterator[types.FunctionType]:
    """Those that the class itself defines, without decorators."""
    for member in vars(kind).values():
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        member = inspect.unwrap(member) if inspect.isfunction(member) else None
        if inspect.isfunction(member) and member.__module__ == kind.__module__:
            yield member


def functions_in(module: str) -> Iterator[tuple[Any, types.FunctionType]]:
    """Those of a loaded module, each after its class or, if it has none, after itself."""
    for owner in list(vars(sys.modules[module]).values()) if module in sys.modules else ():
        if inspect.isclass(owner) and owner.__module__ == module:
            yield from ((owner, function) for function in functions_of(owner))
        elif inspect.isfunction(owner) and owner.__module__ == module:
            yield owner, inspect.unwrap(owner)


def frozen(value: Any, parents: tuple[Any, ...] = ()) -> Any:
    """A copy of a script's function, whose variables keep the values that they have now."""
    if type(value) in _RECORDS or (dataclasses.is_dataclass(value) and not callable(value)):
        return copy.copy(value) if parents else value
    is_own = inspect.isfunction(value) and imported.is_of_script(value)
    if not is_own or imported.is_decorated(value) or any(value is each for each in parents):
        return value
    parents, known = (*parents, value), closure_of(value)
    names = {name for kind, name in words_of(value) if kind == "variable"}
    read = value.__globals__.keys() & {*names, "__name__", "__builtins__"}
    variables = {n: frozen(value.__globals__[n], parents if n in names else ()) for n in read}
    cells = tuple(
        types.CellType(frozen(known[name], parents)) if name in known else cell
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ())
    )
    result = types.FunctionType(
        value.__code__, variables, value.__name__, value.__defaults__, cells
    )
    result.__kwdefaults__ = value.__kwdefaults__
    return result
