"""The quick check sees a change, however this version of Python compiles and speeds up the code."""

import sys
import textwrap
import types

import pytest
import torch

from alf_like._capture.graph import Graph
from alf_like.core._streams import Stream

SET_UP = """
import collections, contextlib, functools, types
gain = 1.0
module = types.ModuleType("inner")
module.gain = 1.0
class Base:
    shared = 1.0
    def __init__(self): self.own = 1.0
    def method(self): return 1.0
    @property
    def shown(self): return self.own
class Derived(Base):
    def method(self): return super().method() * super().shared
class Slotted:
    __slots__ = ("own",)
class Table(dict): pass
thing, slotted, table, plain = Derived(), Slotted(), Table(own=1.0), {"own": 1.0}
slotted.own, attributes = 1.0, vars(other := Base())
"""
GLOBAL, OWN, SHARED = "global gain; gain = x", "thing.own = x", "Base.shared = x"
# The body of a function that reads a number, and that of one which sets it to `x`.
CASES = {
    "global": ("return gain", GLOBAL),
    "global in a comprehension": ("return sum([\n  gain\n  for _ in range(1)])", GLOBAL),
    "global in a generator": ("def g():\n  yield 1\n  yield gain\nreturn [*g()][1]", GLOBAL),
    "global after a call": ("return (\n  thing.method()\n  * gain\n)", GLOBAL),
    "global in a branch": ("return (0 if thing is None\n  else\n  gain)", GLOBAL),
    "global in a handler": ("try: {}[0]\nexcept KeyError: return gain", GLOBAL),
    "global after with": ("with contextlib.suppress(KeyError): {}[0]\nreturn gain", GLOBAL),
    "global in a class": ("class New:\n  value = gain\nreturn New.value", GLOBAL),
    "global in a string": ("return float(f'''{\n  gain}''')", GLOBAL),
    "global in a callback": ("return functools.reduce(lambda a, b: gain, (0, 0))", GLOBAL),
    "module": ("return 1 * module.gain", "module.gain = x"),
    "attribute": ("return 1 * thing.own", OWN),
    "property": ("return 1 * thing.shown", OWN),
    "pattern": ("match thing:\n  case Base(own=found): return found", OWN),
    "names in a comprehension": ("return [getattr(Base, n) for n in ('mro', 'shared')][1]", SHARED),
    "class": ("return 1 * Base.shared", SHARED),
    "class through an object": ("return 1 * thing.shared", SHARED),
    "class through super": ("return thing.method()", SHARED),
    "method through super": ("return thing.method()", "if x != 1: Base.method = lambda _: x"),
    "shadowed by an object": ("return thing.shared", "if x != 1: thing.shared = x"),
    "shadowed method": ("return thing.method()", "if x != 1: thing.method = lambda: x"),
    "deleted": ("return getattr(thing, 'own', 2)", "thing.own = 1.0\nif x != 1: del thing.own"),
    "slot": ("return 1 * slotted.own", "slotted.own = x"),
    "object's dictionary": ("return attributes['own']", "other.own = x"),
    "emptied object": ("return attributes.get('own', 2)", "if x != 1: del other.own"),
    "entry": ("return plain['own']", "plain['own'] = x"),
    "entry of a subclass": ("return table['own']", "table['own'] = x"),
    "merged": ("return plain['own']", "plain.__ior__({'own': x})"),
    "refilled": ("return plain['own']", "plain.clear(); plain.update({'own': x})"),
    "popped": ("return plain.get('own', 2)", "if x != 1: plain.popitem()"),
    "default": ("return plain.get('new', 1)", "if x != 1: plain.setdefault('new', x)"),
}
if sys.version_info >= (3, 12):
    CASES["type alias"] = ("class New:\n  type A = gain\nreturn New.A.__value__", GLOBAL)


@pytest.mark.parametrize("name", CASES)
def test_change_is_seen_in_code_that_has_run_many_times(name):
    code = types.ModuleType("code")
    read, write = (textwrap.indent(body, "  ") for body in CASES[name])
    exec(f"{SET_UP}\ndef read():\n{read}\ndef write(x):\n{write}", vars(code))

    def warm_up():
        for _ in range(200):
            code.write(1.0)
            assert code.read() == 1

    warm_up()
    out = torch.zeros(())
    watch = Graph(lambda _: out.add_(code.read()), None, Stream(0), True).watch
    warm_up()
    assert not watch.changed()
    code.write(2.0)
    assert code.read() == 2 and watch.changed()
