"""The least that training could cost: the environment's own steps, and the matrix products."""

import ctypes
import functools
import time
import timeit

import gymnasium
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks import internals
from benchmarks.programs.training import train_alf_like
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.whole_loop import TRAININGS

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
    out, kernel = torch.empty_like(a), internals.matrix_kernel()
    strides = (ctypes.c_long * 8)(*a.stride() * 4)
    sizes = [ctypes.c_long(len(a))] * 3

    def multiply():
        pointers = (a.data_ptr(), b.data_ptr(), 0, out.data_ptr())
        kernel(*sizes, *map(ctypes.c_void_p, pointers), strides)

    return multiply


# Each takes two square float32 tensors, and returns a function that multiplies them.
BACK_ENDS = {"alf_like": own_product, "torch": torch_product, "NumPy": numpy_product}
if torch.backends.mkldnn.is_available():
    BACK_ENDS["oneDNN"] = onednn_product


def best_seconds(function, number=1):
    """Of one call. Noise only ever adds time, so the best trial is the nearest to the truth."""
    return (
        min(timeit.repeat(function, timer=time.process_time, number=number, repeat=TRIALS)) / number
    )


def best_gigaflops(back_end):
    rates = []
    for size in MATRIX_SIZES:
        product, flops = back_end(torch.randn(size, size), torch.randn(size, size)), 2 * size**3
        rates.append(flops / best_seconds(product, max(1, int(FLOPS_PER_TRIAL / flops))))
    return max(rates) / 1e9


def gigaflops():
    """Of each back end, on one thread."""
    torch.set_num_threads(1)
    return {name: best_gigaflops(back_end) for name, back_end in BACK_ENDS.items()}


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


def flops_per_update(workload):
    """Of the second eager iteration, so acting counts, but the initial collection does not."""

    def count(num_iterations):
        settings = {"compile": False, "num_iterations": num_iterations}
        with FlopCounter() as counter:
            run = train_alf_like(workload, settings, "create_environment.backend = 'gymnasium'")
        return counter.flops, run.updates

    flops, updates = (second - first for first, second in zip(count(1), count(2)))
    return flops / updates


def floors(names):
    """Each back end's GFLOP/s, and each workload's bare Gymnasium step and FLOPs an update."""
    workloads = {
        name: {
            "step_microseconds": step_microseconds(WORKLOADS[name].env_name),
            "update_flops": flops_per_update(name),
        }
        for name in names
    }
    return {"gigaflops": gigaflops(), "workloads": workloads}


def whole_loops(names):
    """The best GFLOP/s, and the least seconds of each training's products and Gymnasium steps."""
    rate, seconds = max(gigaflops().values()), {}
    for name in names:
        training = TRAININGS[name]
        seconds[name] = {
            "products": flops_per_update(name) * training.updates / rate / 1e9,
            "steps": step_microseconds(training.env_name) * training.env_steps / 1e6,
        }
    return {"gigaflops": rate, "seconds": seconds}


def rate_and_flops(workload):
    return {"gigaflops": max(gigaflops().values()), "flops": flops_per_update(workload)}
