"""Compiles a traced graph with Inductor. Every use of Inductor's private names is here."""

import functools
import os
import shutil
import warnings
from collections.abc import Callable, Sequence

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
    from torch import _inductor

    with hidden_from_children(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        compiled = _inductor.compile(trace.graph, list(trace.inputs), _OPTIONS)
    return functools.partial(compiled, *trace.inputs)
