"""Compiles a traced graph with Inductor. Every use of Inductor's private names is here."""

import functools
import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_like.core._signals import hidden_from_children
from alf_like.runtime._tracer import Trace

# With the C++ wrapper a graph is one call and one compilation, instead of one for each kernel.
_OPTIONS = {"cpp_wrapper": True, "compile_threads": 1}


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would call exists."""
    default = "clang++" if os.uname().sysname == "Darwin" else "g++"
    return shutil.which(os.environ.get("CXX", default)) is not None


def compile_trace(trace: Trace) -> Callable[[], Sequence[Tensor]]:
    """A function that runs the graph on its inputs. Inductor keeps its own cache on disk."""
    from torch import _guards, _inductor
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # Inductor skips its graph cache unless there is a shape environment.
    context = _guards.TracingContext(FakeTensorMode(shape_env=ShapeEnv()))
    with (
        hidden_from_children(),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        _guards.tracing(context),
        _inductor.config.patch(_OPTIONS),
    ):
        compiled: Any = compile_fx(trace.graph, list(trace.inputs), ignore_shape_env=True)
    return functools.partial(compiled, *trace.inputs)
