"""The environment's own steps, and the dense matrix products: `floor.py WORKLOAD...`.

The last line of stdout is JSON: the GFLOP/s of each matrix back end, and for each workload the
microseconds of a bare Gymnasium step and the FLOPs of one update's matrix products.
"""

import ctypes
import functools
import json
import sys
import timeit
from unittest import mock

import gymnasium
import numpy as np
import torch
from contestants import WORKLOADS, train_alf_like
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from alf_like._capture.cpu.program import matmul
from alf_like._capture.step import Captured

MATRIX_SIZES = (128, 256, 512, 1024)
FLOPS_PER_TRIAL = 2e9
STEPS_PER_TRIAL = 2000
TRIALS = 10


def torch_product(a, b):
    return functools.partial(torch.mm, a, b, out=torch.empty_like(a))


def onednn_product(a, b):
    weight = torch.ops.mkldnn._reorder_linear_weight(b, len(a))
    return functools.partial(torch.ops.mkldnn._linear_pointwise, a, weight, None, "none", [], "")


def numpy_product(a, b):
    return functools.partial(np.matmul, a.numpy(), b.numpy(), out=np.empty_like(a.numpy()))


def own_product(a, b):
    out = torch.empty_like(a)
    strides = (ctypes.c_long * 8)(*a.stride() * 4)
    sizes = [ctypes.c_long(len(a))] * 3

    def multiply():
        pointers = (a.data_ptr(), b.data_ptr(), 0, out.data_ptr())
        matmul()(*sizes, *map(ctypes.c_void_p, pointers), strides)

    return multiply


# Each takes two square float32 tensors, and returns a function that multiplies them.
BACK_ENDS = {"alf_like": own_product, "torch": torch_product, "NumPy": numpy_product}
if torch.backends.mkldnn.is_available():
    BACK_ENDS["oneDNN"] = onednn_product


def best_seconds(function, number=1):
    """Of one call. Noise only ever adds time, so the best trial is the nearest to the truth."""
    return min(timeit.repeat(function, number=number, repeat=TRIALS)) / number


def best_gigaflops(back_end):
    rates = []
    for size in MATRIX_SIZES:
        product, flops = back_end(torch.randn(size, size), torch.randn(size, size)), 2 * size**3
        rates.append(flops / best_seconds(product, max(1, int(FLOPS_PER_TRIAL / flops))))
    return max(rates) / 1e9


def step_microseconds(env_name):
    """With random actions, and with the resets that they lead to."""
    env = gymnasium.make(env_name)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(STEPS_PER_TRIAL)]
    if isinstance(env.action_space, gymnasium.spaces.Discrete):
        actions = list(map(int, actions))  # Gymnasium checks Python's integers faster.

    def play():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return best_seconds(play) / STEPS_PER_TRIAL * 1e6


class FlopCounter(TorchDispatchMode):
    """`FlopCounterMode` without its tracking of modules, which `autograd.grad` does not allow."""

    flops = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if formula := flop_registry.get(function.overloadpacket):
            self.flops += formula(*arguments, **options or {}, out_val=result)
        return result


def update_flops(workload):
    counter, call = FlopCounter(), Captured.__call__

    def counted(captured, *arguments, **options):
        if captured._name != "the update":
            return call(captured, *arguments, **options)
        with counter:
            return call(captured, *arguments, **options)

    with mock.patch.object(Captured, "__call__", counted):
        run = train_alf_like(workload, {"compile": False, "num_iterations": 2})
    if not counter.flops:
        raise RuntimeError(f"the eager update of {workload} made no product that torch can count")
    return counter.flops / run.updates


def main():
    torch.set_num_threads(1)
    workloads = {
        name: {
            "step_microseconds": step_microseconds(WORKLOADS[name].env_name),
            "update_flops": update_flops(name),
        }
        for name in sys.argv[1:]
    }
    rates = {name: best_gigaflops(back_end) for name, back_end in BACK_ENDS.items()}
    print(json.dumps({"gigaflops": rates, "workloads": workloads}))


if __name__ == "__main__":
    main()
