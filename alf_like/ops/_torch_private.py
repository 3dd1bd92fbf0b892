"""The names that torch keeps private, and those that only some of its versions have.

One that this torch lacks does not stop the import. It is listed in `missing`, and steps then run
eagerly. The private fields of tensors and operations are tried by `_capture/self_check.py`.
"""

import contextlib
import functools
import operator
import re
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

missing: list[str] = []


def _find(path: str) -> Any:
    def absent(*_: Any, **__: Any) -> None:
        raise RuntimeError(f"torch {torch.__version__} has no torch.{path}")

    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        missing.append(f"torch.{path}")
        return absent


has_storage = _find("_C._has_storage")
without_function_modes = _find("_C.DisableTorchFunction")
without_dispatch_modes = _find("_C._DisableTorchDispatch")
GlobalStateGuard = _find("_C._dynamo.guards.GlobalStateGuard")
dict_version = _find("_C._dynamo.guards.dict_version")
fused_adam, fused_adamw = _find("_fused_adam_"), _find("_fused_adamw_")
assert_async = _find("ops.aten._assert_async.msg")
zeros_without_memory = _find("ops.aten._efficientzerotensor.default")
optimized_execution = _find("jit.optimized_execution")
detect_causal_mask = _find("nn.modules.transformer._detect_is_causal_mask")
is_in_torch_func = _find("_C._are_functorch_transforms_active")
next_node_number = _find("_C._autograd._get_sequence_nr")
validations = [
    _find(f"distributions.{name}")
    for name in (
        "Distribution._validate_sample",
        "constraints._Symmetric.check",
        "constraints._PositiveDefinite.check",
        "constraints._PositiveSemidefinite.check",
    )
]


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import Dynamo, which takes seconds.


# A copy of `torch.autograd.grad` that does not ask function modes. So a mode can call it, and stay
# on for the backward pass. Only torch 2.13 and later have `redispatch_function` for that.
grad_past_modes = types.FunctionType(
    torch.autograd.grad.__code__,
    vars(torch.autograd) | {"has_torch_function": lambda _: False},
    argdefs=torch.autograd.grad.__defaults__,
)


@functools.cache
def onednn_has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def cpu_capabilities() -> Mapping[str, Any]:
    """The processor's `cpu_name`, and True for each instruction set that it has."""
    if hasattr(torch.cpu, "get_capabilities"):  # Torch 2.10 does not.
        return torch.cpu.get_capabilities()
    found: dict[str, Any] = {}
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        found = dict.fromkeys(re.findall(r" ((?:ss+e|avx|amx|fma|asimd|sve|bf16)\w*)", text), True)
        if name := re.search(r"model name\s*: (.*)", text):
            found["cpu_name"] = name[1]
    return found
