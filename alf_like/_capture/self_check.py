"""Finds out whether the tracer and the guard work with this Python and this torch.

Both rest on internals that a new version may change without notice. So before anything is compiled,
they are tried on small steps whose answers are known.
"""

import contextlib
import functools
import logging
import platform
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from alf_like._capture.graph import Graph
from alf_like._capture.refusals import Untraceable
from alf_like._capture.trace import interpreter
from alf_like._capture.tracer import trace
from alf_like.core._streams import Stream
from alf_like.ops import _torch_private

_log = logging.getLogger(__name__)

_WARM_UP = 80  # After so many runs, CPython has put faster instructions into a function.


@functools.cache
def obstacle() -> str | None:
    """Why steps must run eagerly in this process, if they must."""
    try:
        _check()
    except Exception as error:
        _log.debug("The self-check failed.", exc_info=error)
        versions = f"torch {torch.__version__} and Python {platform.python_version()}"
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"the compiler's self-check fails with {versions} ({cause})"
    return None


def _check() -> None:
    _require(not _torch_private.missing, f"it lacks {', '.join(_torch_private.missing)}")
    with torch.inference_mode(False), Stream(0), torch.autocast("cpu", enabled=False):
        _check_trace()
        _check_refusals()
        _check_guard()


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise RuntimeError(otherwise)


def _check_trace() -> None:
    """A trace follows its inputs, and has the draws, the gradients and the writes of eager code."""
    weight, out = torch.linspace(0.1, 0.4, 20).requires_grad_(), torch.zeros(20)

    def step() -> list[Tensor]:
        chances = weight.detach()
        noise = torch.normal(chances, chances) + chances.bernoulli() + chances.multinomial(1)
        loss = (weight * (noise + torch.rand(20))).square().sum()
        out.add_(torch.autograd.grad(loss, weight)[0])
        return []

    traced = trace(step)
    _require(not out.any(), "tracing changes a tensor")
    weight.detach().mul_(2)
    with Stream(1):
        for draw in traced.draws:
            draw()
    interpreter(traced.calls, {})()
    found = out.clone()
    out.zero_()
    with Stream(1):
        step()
    _require(torch.allclose(found, out, atol=1e-5), "a trace differs from eager code")


def _check_refusals() -> None:
    x = torch.ones(2, requires_grad=True)

    def read_in_a_hook() -> None:
        y = x + 1
        y.register_hook(lambda gradient: gradient.tolist() and None)
        torch.autograd.grad(y.sum(), x)

    steps: dict[str, Callable[[], object]] = {
        "reads a value": lambda: torch.equal(x, x),
        "reads a value in a backward pass": read_in_a_hook,
        "has a shape that depends on values": x.nonzero,
    }
    for what, step in steps.items():
        with contextlib.suppress(Untraceable):
            trace(lambda: [x] if step() else [])  # noqa: B023
            raise RuntimeError(f"the tracer accepts a step that {what}")


def _check_guard() -> None:
    """The quick check sees a change in each kind of place, and the backstop one that is hidden."""

    class Settings:
        shared = 1.0

        def __init__(self) -> None:
            self.own = 1.0

    module: Any = types.ModuleType("settings")
    exec("gain = scale = 1.0\ndef read(): return gain", vars(module))
    settings, other, layer = Settings(), Settings(), nn.Identity()
    table, items, cell, hidden = vars(other), [1.0], 1.0, (lambda gain=1.0: gain)
    empty: dict[str, float] = {}
    tensor, out = torch.ones(2)[:1], torch.zeros(1)

    def read() -> float:
        attributes = settings.own * settings.shared * module.scale * layer.training
        entries = table["own"] * items[0] * empty.get("gain", 1.0)
        return attributes * entries * module.read() * cell * hidden()

    def assign(owner: Any, value: float) -> None:
        owner.own = value

    def rebind(value: float) -> None:
        nonlocal cell
        cell = value

    for _ in range(_WARM_UP):
        read()
    graph = Graph(lambda _: out.add_(tensor * read()), None, Stream(0), True)  # type: ignore[arg-type]
    changes: dict[str, Callable[[], object]] = {
        "an attribute": lambda: assign(settings, 2.0),
        "an object's dictionary": lambda: assign(other, 2.0),
        "an object's class": lambda: setattr(settings, "__class__", type("New", (Settings,), {})),
        "a class": lambda: setattr(Settings, "shared", 2.0),
        "a module": lambda: setattr(module, "scale", 2.0),
        "a global": lambda: setattr(module, "gain", 2.0),
        "a closure": lambda: rebind(2.0),
        "an empty dictionary": lambda: empty.update({"gain": 2.0}),
        "a list": lambda: items.append(2.0),
        "a layer's mode": layer.eval,
        "a tensor's memory": lambda: setattr(tensor, "data", torch.ones(1)),
        "a tensor's offset": lambda: tensor.as_strided_((1,), (1,), 1),
        "autocast": lambda: torch.set_autocast_enabled("cpu", True),
        "grad mode": lambda: torch.set_grad_enabled(False),
    }
    for what, change in changes.items():
        for owner in [settings, other] * _WARM_UP:
            assign(owner, 1.0)
        _require(not graph.watch.changed(), "the guard sees a change where there is none")
        change()
        _require(changed := graph.watch.changed(), f"the guard misses a change of {what}")
        for place in changed:
            place.write(place.copy)
    _require(graph.difference() is None, "the backstop sees a change where there is none")
    hidden.__defaults__ = (2.0,)
    _require(graph.difference(), "the backstop misses a change")
