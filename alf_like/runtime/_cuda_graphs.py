"""Replays a trace as CUDA graphs, which saves launching each of its kernels from Python."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from alf_like.runtime._trace import Call, Trace, View, interpreter

_Step = Callable[[], None]


def _is_on_gpu(call: Call) -> bool:
    """A call that writes nothing is a check, which has to wait for the GPU's values."""
    devices = {view.buffer.device.type for view in call.views}
    return devices == {"cuda"} and bool(call.writes)


def _as_graph(step: _Step, views: list[View]) -> _Step:
    graph, device = torch.cuda.CUDAGraph(), views[0].buffer.device
    stream = torch.cuda.Stream(device)
    # A failed capture would leave its stream current.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(stream),
        torch.cuda.graph(graph, stream=stream),
    ):
        step()  # Capturing runs nothing.
    return graph.replay


def uses_gpu(trace: Trace) -> bool:
    return any(v.buffer.device.type != "cpu" for c in trace.calls for v in c.views)


class Replayed:
    """Calling it runs the trace. It returns the outputs, which the next call overwrites.

    Each stretch of calls that stays on the GPU is one graph. Calls that touch the host's memory,
    such as copying an observation in or an action out, are made between the graphs.
    """

    def __init__(self, trace: Trace) -> None:
        stretches = [
            (key, list(calls)) for key, calls in itertools.groupby(trace.calls, _is_on_gpu)
        ]
        users = collections.Counter(view.buffer for view in trace.outputs)
        for _, calls in stretches:
            users.update({view.buffer for call in calls for view in call.views})
        # A graph holds addresses, so what passes between stretches needs memory that stays put.
        self._homes = {
            buffer: torch.UntypedStorage(buffer.size, device=buffer.device)
            for buffer, count in users.items()
            if buffer.storage is None and count > 1
        }
        self._steps = []
        for on_gpu, calls in stretches:
            step = interpreter(calls, self._homes)
            self._steps.append(_as_graph(step, calls[0].views) if on_gpu else step)
        self._outputs = [view.tensor(self._homes[view.buffer]) for view in trace.outputs]

    def __call__(self) -> list[Tensor]:
        for step in self._steps:
            step()
        return self._outputs
