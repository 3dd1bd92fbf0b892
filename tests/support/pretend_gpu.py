"""Tensors on the CPU that say they are on `cuda:0`, and obey its rules on mixing devices."""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from alf_like._capture import self_check
from alf_like.core._tracing import is_traced
from alf_like.core.nest import flatten

GPU = torch.device("cuda", 0)
_MAY_MIX = {"copy_", "to", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_INDEXING = {"__getitem__", "__setitem__"}
_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def _names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _gradients(*arguments, grad=torch.autograd.grad, **options):
    found = grad(*arguments, **options)
    for gradient in flatten(found):
        gradient.untyped_storage().is_on_gpu = True
    return found


class _Rules(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensors = [leaf for leaf in flatten((args, kwargs)) if isinstance(leaf, Tensor)]
        is_there = any(map(is_on_gpu, tensors))
        if name == "__get__" and is_there:
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if (field := function.__self__.__name__) in answers:
                return answers[field]
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and is_there and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        on_host = [tensor for tensor in tensors if tensor.ndim and not is_on_gpu(tensor)]
        is_indexed = name in _INDEXING and is_on_gpu(args[0])
        is_written = name.endswith("_") and not name.endswith("__") and tensors
        is_mixed = on_host or (is_written and not is_on_gpu(tensors[0])) or name == "stack"
        is_inner = isinstance(function, torch._ops.OpOverload)  # A graph makes it.
        may_mix = name in _MAY_MIX or is_indexed or is_inner or all(map(is_on_gpu, tensors))
        if is_there and is_mixed and not may_mix:
            raise RuntimeError(f"{name} found at least two devices, cuda:0 and cpu")
        wanted = [v for v in (*args[1:], kwargs.get("device")) if isinstance(v, str | torch.device)]
        wanted = ["cpu"] if name == "cpu" else [v for v in wanted if str(v)[:3] in ("cpu", "cud")]
        wanted = [] if is_inner else wanted
        goes_there = _names_gpu(wanted[0]) if wanted else is_there
        args = ["cpu" if _names_gpu(value) else value for value in args]
        kwargs = {key: "cpu" if _names_gpu(value) else value for key, value in kwargs.items()}
        result = function(*args, **kwargs)
        comes_back = not goes_there or (name == "copy_" and not is_on_gpu(args[0]))
        if is_there and not is_inner and (comes_back or name in _WAITS):
            self.machine.wait()
        if tensors and result is tensors[0] and wanted and goes_there != is_on_gpu(result):
            result = result.clone()
        given = {tensor.untyped_storage()._cdata for tensor in tensors}
        for leaf in flatten(result) if goes_there else ():
            if isinstance(leaf, Tensor) and leaf.untyped_storage()._cdata not in given:
                leaf.untyped_storage().is_on_gpu = self.machine.start()
        return result


class Machine:
    """`seed` stands for the state of the GPU's generator."""

    def __init__(self):
        self.has_started, self.seed, self.may_wait_in_graphs = False, 0, True

    def start(self):
        self.has_started = True
        return True

    def wait(self):
        assert self.may_wait_in_graphs or not is_traced(), "a graph waits for the GPU"


@contextlib.contextmanager
def pretend_gpu():
    self_check.obstacle()  # It runs once in a process, and is not to run under these rules.
    machine = Machine()
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "is_initialized": lambda: machine.has_started,
        "get_device_name": lambda device: "a pretended GPU",
        "mem_get_info": lambda device: (2**30, 2**30),
        "manual_seed_all": lambda seed: setattr(machine, "seed", seed),
        "get_rng_state": lambda: torch.tensor([machine.seed]),
        "get_rng_state_all": list,
        "set_rng_state": lambda state: setattr(machine, "seed", int(state)),
    }
    gradients = mock.patch.object(torch.autograd, "grad", _gradients)
    with mock.patch.multiple(torch.cuda, **functions), gradients, _Rules(machine):
        yield machine
