"""Many off-policy iterations in one call, while nothing needs Python between them.

`iterations.cpp` calls the graphs that single iterations call, so a run's bits do not depend on
which of its iterations were made here.
"""

import dataclasses
import time

import numpy as np
import torch

from alf_like._capture.graph import most_at_once
from alf_like._runtime.batches.replay import ReplayBatches
from alf_like._runtime.collector import Collector
from alf_like._runtime.learner import Learner
from alf_like._runtime.loops.plan import Plan, address
from alf_like._runtime.replay import Replay
from alf_like._runtime.rollout import Rollout
from alf_like._runtime.schedules import Schedules
from alf_like.algorithms.base import Algorithm, OffPolicyAlgorithm
from alf_like.core import _ranks
from alf_like.core.schedulers import Progress
from alf_like.data.replay_buffer import ReplayBuffer

_METHODS = (
    "train_iter collect_initial_steps unroll observe_for_replay train_from_replay_buffer "
    "finish_iteration after_train_iter should_stop_updates"
)
_USUAL = {name: getattr(OffPolicyAlgorithm, name) for name in _METHODS.split()}
_LONGEST_CYCLE = 16  # Of updates, after which all optimizers' periods start again.


def iteration_loop(
    algorithm: Algorithm,
    collector: Collector,
    replay: Replay,
    batches: ReplayBatches,
    learner: Learner,
    progress: Progress,
) -> "IterationLoop | None":
    """None for a run each of whose iterations needs Python."""
    rollout, settings = collector.source, replay.settings
    if not isinstance(rollout, Rollout) or not rollout.is_all_in_torch or _ranks.current().size > 1:
        return None
    needs_python = (
        collector.looks_at_unrolls,
        replay.preprocessing is not None,
        replay.epochs is not None or settings.clear_replay_buffer,
        replay.samplers.need_python or batches.draws_ahead,
        type(replay.buffer) is not ReplayBuffer,
    )
    if any(needs_python):
        return None
    return IterationLoop(algorithm, collector, rollout, replay, batches, learner, progress)


@dataclasses.dataclass
class IterationLoop:
    algorithm: Algorithm
    collector: Collector
    rollout: Rollout
    replay: Replay
    batches: ReplayBatches
    learner: Learner
    progress: Progress

    def __post_init__(self) -> None:
        buffer, environment = self.replay.buffer, self.rollout.environment
        unroll, window = self.rollout.latest, buffer.window
        fields = {
            "unroll": unroll._table.bytes[-unroll.length - 1 :],
            "unroll_length": unroll.length,
            "newest_row": self.rollout.actor.row,
            "row_bytes": self.rollout.actor.row.nbytes,
            "batch_size": environment.batch_size,
            "is_sound": environment.is_sound,
            "num_steps": environment.num_steps,
            "num_ended": environment.num_ended,
            "ring": buffer._table.bytes,
            "ring_length": len(buffer._table.bytes),
            "max_length": buffer.max_length,
            "window_length": window.length + window.look_ahead,
            "cursor": buffer._cursor_array,
            "updates_per_iteration": self.replay.settings.num_updates_per_train_iter,
            "is_finite": self.learner.finite.has_passed,
        }
        self._plan = Plan("iterations.cpp", fields, 8)
        self._most = 2

    def run(self, count: int, schedules: Schedules) -> int:
        """Make up to `count` iterations, without summaries. Returns how many, which may be 0."""
        learner, acting, buffer = self.learner, self.rollout.acting, self.replay.buffer
        if learner.cycle > _LONGEST_CYCLE or not buffer.can_sample or not self._is_usual():
            return 0
        variants = learner.next_variants(self.batches)
        graphs = [acting.graphs.native(None), *map(learner.update.graphs.native, variants)]
        if not all(graphs) or not (acting.is_compiled and learner.update.is_compiled):
            return 0
        counters = vars(self.progress), buffer  # They stand still in here.
        if any(graph and graph.watch.watches(each) for graph in graphs for each in counters):
            return 0
        count, start = min(count, self._most), time.perf_counter()
        tensors = schedules.tensors()
        if any(tensor.dtype != torch.float32 for tensor in tensors):
            return 0
        values = np.array(self._values_ahead(count, schedules) if tensors else (), np.float32)
        targets = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
        entries = np.array([graph.entry for graph in graphs if graph], np.int64)
        done = np.zeros(3, np.int64)
        learner.note_stream()
        fault = self._plan.run(
            *(count, address(entries), address(entries[1:]), len(variants)),
            *(address(targets), len(targets), address(values), address(done)),
        )
        iterations, updates, steps = done.tolist()
        self.progress.iteration += iterations
        self.progress.updates += updates
        buffer._follow_cursor()
        acting.graphs.note_calls(None, iterations * self.rollout.latest.length, max(fault, 0))
        last = variants[(updates - 1) % len(variants)]
        learner.update.graphs.note_calls(last, updates, max(-fault, 0))
        self.collector.note(self.rollout.settle(steps))
        learner.check_finite(last, None, updates)
        # Values that are worked out beyond the end of an episode are wasted.
        self._most = most_at_once(iterations, time.perf_counter() - start)
        self._most = min(self._most, 2 * iterations + 8) if tensors else self._most
        return iterations

    def _is_usual(self) -> bool:
        methods = ((getattr(self.algorithm, name), usual) for name, usual in _USUAL.items())
        is_usual = all(getattr(method, "__func__", None) is usual for method, usual in methods)
        return is_usual and not self.collector.is_in_initial_collection()

    def _values_ahead(self, count: int, schedules: Schedules) -> list[list[float]]:
        """The counters are known as long as no episode ends."""
        progress, environment = dataclasses.replace(self.progress), self.rollout.environment
        num_steps = self.rollout.latest.length * environment.batch_size
        rows = [[tensor.item() for tensor in schedules.tensors()]]
        progress.env_steps -= environment.num_about_to_restart
        for _ in range(count - 1):
            progress.iteration += 1
            progress.env_steps += num_steps
            progress.updates += self.replay.settings.num_updates_per_train_iter
            rows.append(schedules.values_at(progress))
        return rows
