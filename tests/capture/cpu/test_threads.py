"""Threads give the bits of one, but for sums along rows, and leave the process alone."""

import concurrent.futures
import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from graphs import compiled

from alf_like._process.fork import fork

TASKS = Path("/proc/self/task")
on_linux = pytest.mark.skipif(not TASKS.exists(), reason="it reads /proc")
generator = torch.Generator().manual_seed(0)
X, W, V, BATCH = (
    torch.randn(shape, generator=generator)
    for shape in [(301, 200), (330, 200), (330, 2), (5, 40, 70)]
)


def layers():
    hidden = torch.addmm(W[:, 0], X, W.T).relu()
    products = [hidden @ V, hidden.T @ X, hidden.T @ X[:, :3], X[:3] @ W.T, BATCH @ BATCH.mT]
    along_rows = (hidden > 0).float().sum(1)  # The compiler chooses its order, so it is exact.
    return [*products, hidden.sum(0), along_rows, hidden.argmax(1), hidden.T.tanh() * V[:, :1]]


def compiled_for(num_threads, function):
    before = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        return compiled(function)
    finally:
        torch.set_num_threads(before)


@pytest.fixture(scope="module")
def program():
    return compiled_for(3, layers)


@pytest.fixture(scope="module")
def is_right():
    expected = compiled_for(1, layers)()
    torch.testing.assert_close(expected, layers(), rtol=1e-4, atol=1e-2)

    def check(program):
        for output in program():
            output.zero_()
        return all(map(torch.equal, program(), expected))

    return check


def test_threads_change_no_bit(program, is_right):
    assert not program.left_to_torch
    assert all(is_right(program) for _ in range(20))


def test_graphs_may_run_at_once(program, is_right):
    with concurrent.futures.ThreadPoolExecutor() as callers:
        programs = [program, compiled_for(3, layers)]
        assert all(callers.map(lambda p: all(is_right(p) for _ in range(20)), programs))


def test_copy_of_a_process_with_workers_computes_the_same(program, is_right):
    program()
    assert fork(lambda: is_right(program) or os._exit(1)).wait(60) == 0


@on_linux
def test_workers_take_no_signals_and_end_when_idle(program):
    def workers():
        """The mask of blocked signals of each new thread."""
        masks = []
        for task in set(TASKS.iterdir()) - before:
            with contextlib.suppress(OSError):
                masks.append(int((task / "status").read_text().split("SigBlk:")[1].split()[0], 16))
        return masks

    time.sleep(0.1)
    before, deadline = set(TASKS.iterdir()), time.monotonic() + 60
    while not (masks := program() and workers()):
        assert time.monotonic() < deadline, "no worker has started"
    assert all(mask >> signal.SIGINT - 1 & mask >> signal.SIGTERM - 1 & 1 for mask in masks)
    while workers():
        assert time.monotonic() < deadline, "a worker has stayed"


def test_workers_flush_denormal_numbers_when_their_caller_does():
    tiny = torch.full((300_000,), 1e-30)
    program = compiled_for(2, lambda: [tiny * 1e-10])
    try:
        for flushes in (False, True) * 20:
            is_flushed = torch.set_flush_denormal(flushes) and flushes
            bits = program()[0].numpy().view("int32")
            assert not bits.any() if is_flushed else bits.all()
    finally:
        torch.set_flush_denormal(False)
