"""Replays a trace as CUDA graphs, which saves launching each of its kernels from Python."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from alf_like._capture.cpu.schedule import without_unused
from alf_like._capture.refusals import REQUIRE
from alf_like._capture.trace import Call, Trace, interpreter
from alf_like.core import _ranks
from alf_like.core._streams import isolated_streams

aten = torch.ops.aten
_Step = Callable[[], None]


class _Capturer:
    """All graphs on a GPU are captured on one stream, and share the memory of their temporaries.

    That is safe since they run one after another, and none leaves anything in that memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        # It also puts the earlier stream back after a capture that has failed.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self._device)

    def as_graph(self, step: _Step) -> _Step:
        # A pool ends with its last graph, so it is taken from one that lives.
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        pool = None if other is None else other.pool()
        # Other threads, such as NCCL's, may go on using the GPU.
        with self.on_stream(), torch.cuda.graph(graph, pool, self._stream, "thread_local"):
            step()  # Capturing runs nothing.
        self._graphs.add(graph)
        return graph.replay


_capturer = functools.cache(_Capturer)


def _is_on_gpu(call: Call) -> bool:
    """A call that writes nothing may be a check that reads the GPU's values."""
    devices = {view.buffer.device.type for view in call.views}
    return devices == {"cuda"} and (bool(call.writes) or call.operation is REQUIRE)


def gpu_of(trace: Trace) -> torch.device | None:
    devices = (view.buffer.device for call in trace.calls for view in call.views)
    return next((device for device in devices if device.type == "cuda"), None)


def _needed(trace: Trace) -> list[Call]:
    """A draw is needed even where its numbers are not, since it moves the generator on."""
    draws = (c for c in trace.calls if torch.Tag.nondeterministic_seeded in c.operation.tags)
    kept = [*trace.outputs, *(view for call in draws for view in call.writes)]
    return list(map(_without_waiting, without_unused(trace.calls, kept)))


def _without_waiting(call: Call) -> Call:
    """A copy to the GPU need not wait for what is queued there. Its source is read at once."""
    is_copy = call.operation in (aten.copy_.default, aten._to_copy.default)
    if not is_copy or call.result.buffer.device.type != "cuda" or _is_on_gpu(call):
        return call
    return dataclasses.replace(
        call, args=call.args[:2], kwargs=call.kwargs | {"non_blocking": True}
    )


class Replayed:
    """Calling it runs the trace. It returns the outputs, which the next call overwrites.

    Each stretch of calls that stays on the GPU is one graph. Calls that touch the host's memory,
    such as copying an observation in or an action out, are made between the graphs.
    """

    def __init__(self, trace: Trace) -> None:
        calls, capturer = _needed(trace), _capturer(gpu_of(trace))
        stretches = [(key, list(some)) for key, some in itertools.groupby(calls, _is_on_gpu)]
        users = collections.Counter(view.buffer for view in trace.outputs)
        for _, some in stretches:
            users.update({view.buffer for call in some for view in call.views})
        # A graph holds addresses, so what passes between stretches needs memory that stays put.
        self._homes = {
            buffer: torch.UntypedStorage(buffer.size, device=buffer.device)
            for buffer, count in users.items()
            if buffer.storage is None and count > 1
        }
        # Libraries set up their handles and workspaces for a stream when they first meet it.
        restore = trace.backup()
        try:
            with isolated_streams(), _ranks.muted(), capturer.on_stream():
                interpreter([call for call in calls if call.writes], {})()
        finally:
            restore()
        self._steps = []
        for on_gpu, some in stretches:
            step = interpreter(some, self._homes)
            self._steps.append(capturer.as_graph(step) if on_gpu else step)
        self._outputs = [view.tensor(self._homes[view.buffer]) for view in trace.outputs]

    def __call__(self) -> list[Tensor]:
        for step in self._steps:
            step()
        return self._outputs
