"""Matrix products."""

from typing import Any

from alf_like._capture.cpu.products import product
from alf_like._capture.cpu.rules.layouts import as_column
from alf_like._capture.cpu.rules.registry import Statements, rule
from alf_like._capture.cpu.statements import Unsupported
from alf_like._capture.trace import View


@rule("mm", "bmm")
def _mm(out: View, self: View, mat2: View, **_: Any) -> Statements:
    return product(out, self, mat2)


@rule("mv")
def _mv(out: View, self: View, vec: View) -> Statements:
    return product(as_column(out), self, as_column(vec))


@rule("addmm", "baddbmm")
def _addmm(out: View, self: View, beta: float, alpha: float, **factors: Any) -> Statements:
    if (beta, alpha) != (1, 1) or out.buffer is self.buffer:
        raise Unsupported
    left, right = (factors[name] for name in sorted(factors)[:2])
    return product(out, left, right, self)
