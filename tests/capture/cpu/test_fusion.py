"""Fusing loops and reusing memory never changes what a program computes."""

import dataclasses

import numpy as np
import torch
from graphs import compiled
from hypothesis import given, settings
from hypothesis import strategies as st

from alf_like._capture.cpu import program as linker
from alf_like._capture.trace import View

SIDE = 9
VIEWS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.T,
    lambda x: x[0],
    lambda x: x[:, 2],
    lambda x: x[1, 1],
    lambda x: x[3:4],
]
# Whole numbers, so that any difference is a fault and not rounding.
STEPS = [
    lambda a, b, view: a + view(b),
    lambda a, b, view: a * 3 - view(b),
    lambda a, b, view: torch.where(view(a) > view(b), a, b),
    lambda a, b, view: a.T.clone(),
    lambda a, b, view: a - (view(b) + 1).sum(),
    lambda a, b, view: a + b.amax(0),
    lambda a, b, view: a[b[0] % SIDE],
    lambda a, b, view: a.cumsum(0),
    lambda a, b, view: torch.cat([a[4:], b[:4]]),
    lambda a, b, view: a.add_(view(b) + 0),
    lambda a, b, view: [view(a).copy_(view(b) * 2), a][1],
    lambda a, b, view: [view(a).neg_(), b][1],
    lambda a, b, view: [a[1:].copy_(b[:-1].clone()), a][1],
    lambda a, b, view: a.scatter_add_(1, b % SIDE, b + 1),
]
recent = st.integers(1, 5)
programs = st.lists(
    st.tuples(st.sampled_from(STEPS), recent, recent, st.sampled_from(VIEWS)),
    min_size=25,
    max_size=50,
)


def lasting_tensors():
    arrays = np.random.default_rng(0).integers(-9, 9, (4, SIDE, SIDE))
    # The last two are one piece of memory behind two storages, as views of a table are.
    return [torch.from_numpy(arrays[number]) for number in (0, 1, 2, 3, 3)]


def run(program, lasting):
    values = list(lasting)
    for number, (step, first, second, view) in enumerate(program):
        values.append(step(values[-first], values[-second], view))
        if number % 7 == 6:
            values.append(lasting[number % len(lasting)])
    return values[-3:]


@settings(max_examples=30)
@given(programs)
def test_any_program_of_views_and_writes_matches_torch(program):
    ours, theirs = lasting_tensors(), lasting_tensors()
    graph = compiled(lambda: run(program, ours))
    for _ in range(2):
        torch.testing.assert_close(graph(), run(program, theirs), rtol=0, atol=0)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_chain_of_elementwise_steps_is_one_loop_with_no_temporaries(monkeypatch):
    sources, load = [], linker.load
    monkeypatch.setattr(linker, "load", lambda source: load(sources.append(source) or source))
    x, rate = torch.ones(100_000), torch.tensor(0.5)
    program = compiled(lambda: x.sub_((x * x + 3).sqrt() * (rate / 2)) is None or [])
    program()
    assert x.unique().tolist() == [0.5]
    assert sources[0].count("< 100000;") == 1
    assert program._arena.nbytes() < 1000


@settings(max_examples=500)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9)), max_size=3),
    st.integers(0, 12),
    st.booleans(),
)
def test_views_that_share_an_element_are_never_called_apart(axes, offset, flips):
    first = View.temporary((), torch.float32).with_axes(axes)
    second = dataclasses.replace(first.with_axes(axes[::-1] if flips else axes), offset=offset)
    memory = torch.arange(100.0).untyped_storage()
    if np.isin(first.tensor(memory), second.tensor(memory)).any():
        assert first.may_overlap(second) and second.may_overlap(first)


def test_fused_arithmetic_rounds_after_each_step_as_torch_does():
    a, b, c = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(compiled(lambda: [a * b + c])()[0], a * b + c)


@settings(max_examples=12)
@given(programs)
def test_any_program_repeated_in_one_call_matches_torch(program):
    def reading_only_the_first(lasting):
        constant = lasting[0]
        early = [(constant * 2).T.clone(), constant.cumsum(1) + constant.amax(0), constant + 1]
        results = run(program, [*lasting[1:], *early])
        lasting[1].add_(results[0] + results[2] + constant.sum())
        return []

    ours, theirs = lasting_tensors(), lasting_tensors()
    graph = compiled(lambda: reading_only_the_first(ours))
    for _ in range(2):
        assert graph.repeat(3, None, None) == 3
        for _ in range(3):
            reading_only_the_first(theirs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        ours[0].add_(1), theirs[0].add_(1)


def test_a_loop_transposes_its_weights_once_and_follows_writes_through_an_alias(monkeypatch):
    sources, load = [], linker.load
    monkeypatch.setattr(linker, "load", lambda source: load(sources.append(source) or source))
    weight, rows = torch.eye(64).roll(1, 0), np.eye(4, 64, dtype=np.float32)
    read, written = torch.from_numpy(rows), torch.from_numpy(rows)
    compiled(lambda: [written.copy_(read @ weight.T)]).repeat(5, None, None)
    assert torch.equal(read, torch.eye(4, 64).roll(5, 1))
    assert sources[0].partition("SEGMENT once")[2].partition("}")[0].count("kernel") == 1
