"""A captured step does what its eager code does, or says why it runs eagerly."""

import gc
import itertools
import logging
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.multiprocessing.reductions import StorageWeakRef

from alf_like import ConfigError, TrainingError, summary
from alf_like._capture import cpu
from alf_like._capture.graph_cache import MAX_CHANGES, MAX_GRAPHS
from alf_like._capture.step import Captured, CaptureMode
from alf_like._capture.tracer import trace
from alf_like.core._streams import Stream

COUNT = 1
SETTINGS = {}


class Holder(nn.Module):
    rate = 1.0

    def __init__(self):
        super().__init__()
        self.register_buffer("out", torch.zeros(4, 6))
        self.register_buffer("probs", torch.linspace(0.1, 0.9, 24).reshape(4, 6))
        self.weight = 2.0
        self.history = []
        self.table = {"scale": 1.0}
        self.array = np.ones(1)
        self.generator = np.random.default_rng(0)


def captured(step, enabled=True, required=False):
    holder = Holder()
    mode = CaptureMode(enabled, required)
    return holder, Captured("the step", lambda *_: step(holder), holder, Stream(3), mode)


def results(step, enabled, between=lambda _: None):
    global COUNT
    COUNT, SETTINGS["scale"], Holder.rate = 1, 1, 1.0
    random.seed(0)
    np.random.seed(0)
    holder, call = captured(step, enabled)
    outputs = []
    for _ in range(3):
        call()
        outputs.append(holder.out.clone())
        between(holder)
    return torch.stack(outputs), call.is_compiled


DRAWS = {
    "rand": lambda p: torch.rand(4, 6),
    "randn": lambda p: torch.randn(4, 6),
    "randn_like": torch.randn_like,
    "transposed": lambda p: torch.randn_like(p.T).T,
    "randint": lambda p: torch.randint(2, 9, (4, 6)),
    "randint_like": lambda p: torch.randint_like(p, 7),
    "randperm": lambda p: torch.randperm(6),
    "uniform_": lambda p: torch.empty(6).uniform_(-2, 3),
    "normal": lambda p: torch.normal(1.0, 2.0, (6,)),
    "bernoulli": torch.bernoulli,
    "dropout": lambda p: nn.functional.dropout(p, 0.3),
    "gumbel_softmax": nn.functional.gumbel_softmax,
    "multinomial": lambda p: torch.multinomial(p, 6),
    "Categorical": lambda p: distributions.Categorical(p).sample()[:, None],
    "Normal.sample": lambda p: distributions.Normal(p, p).sample(),
    "Normal.rsample": lambda p: distributions.Normal(p, p).rsample(),
    "bfloat16_bernoulli": lambda p: torch.bernoulli(p.bfloat16()),
    "one_hot": lambda p: nn.functional.one_hot(torch.randint(6, (4,)), 6),
    "after_an_unused_draw": lambda p: [torch.rand(5), torch.rand(6)][1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_graph_makes_the_draws_of_eager_code(name):
    def step(holder):
        holder.out.copy_(DRAWS[name](holder.probs))

    (eager, _), (graph, is_compiled) = results(step, False), results(step, True)
    assert is_compiled
    assert not torch.equal(graph[0], graph[1])
    torch.testing.assert_close(graph, eager)


def count_in_python(h):
    h.weight += 1
    h.out.fill_(h.weight)


def count_in_a_global(h):
    global COUNT
    COUNT += 1
    h.out.fill_(COUNT)


def rebind_buffer(h):
    h.out = h.out + 1


def assign_data(h):
    h.out.data = h.out + 1


def swallow_the_refusal(h):
    try:
        h.out.add_(h.out.sum().item() + 1)
    except Exception:
        h.out.zero_()


def draw_twice_alike(h):
    with torch.random.fork_rng(devices=[]):
        h.out.add_(torch.rand(6))
    h.out.add_(torch.rand(6))


def read_in_a_hook(h):
    x = h.out.clone().requires_grad_()
    y = x + 0
    y.register_hook(lambda gradient: gradient.new_tensor(gradient.tolist()))
    h.out.add_(torch.autograd.grad((y + 1).square().sum(), x)[0])


def write_through_numpy(h):
    h.out.add_(torch.from_numpy(h.array).add_(1))


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand(6)


UNTRACEABLE = {
    "rewound": (draw_twice_alike, "rewinds"),
    "hook": (read_in_a_hook, "reads a tensor's value"),
    "from_numpy": (write_through_numpy, "NumPy array"),
    "custom": (lambda h: h.out.copy_(noisy(h.out)), "custom operation"),
    "resized": (
        lambda h: h.out.add_(h.out.new().resize_as_(h.out).copy_(h.probs)),
        "shape in place",
    ),
    "split": (
        lambda h: h.out.add_(h.probs.tensor_split(h.out[0, :1].long() + 1)[0].sum()),
        "tensor_split",
    ),
    "item": (lambda h: h.out.add_(h.out.sum().item() + 1), "reads a tensor's value"),
    "if": (lambda h: h.out.add_(1 if h.out.sum() < 1 else 5), "reads a tensor's value"),
    "numpy": (lambda h: h.out.add_(float(h.out.numpy().sum()) + 1), "reads a tensor's value"),
    "swallowed": (swallow_the_refusal, "reads a tensor's value"),
    "list_of_tensors": (lambda h: h.out.add_(torch.tensor([h.out.sum() + 1])), "torch.stack"),
    "mask": (lambda h: h.out.add_(len(h.out[h.out < 5])), "shape depends on values"),
    "counter": (count_in_python, "'weight'"),
    "global": (count_in_a_global, "'COUNT'"),
    "clock": (lambda h: h.out.fill_(time.time() > 0), "reads the clock"),
    "append": (lambda h: h.history.append(0) or h.out.fill_(len(h.history)), "'history'"),
    "array": (lambda h: h.out.fill_(np.add(h.array, 1, out=h.array)[0]), "'array'"),
    "rebound_buffer": (rebind_buffer, "'out'"),
    "data": (assign_data, ".data"),
    "python_random": (lambda h: h.out.fill_(random.random()), "Python's or NumPy's random"),
    "numpy_random": (lambda h: h.out.fill_(np.random.rand()), "Python's or NumPy's random"),
    "own_generator": (lambda h: h.out.fill_(h.generator.random()), "'generator'"),
    "gamma": (lambda h: h.out.copy_(distributions.Gamma(h.probs, 1).sample()), "cannot be lifted"),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_step_that_a_graph_would_freeze_runs_eagerly(name, caplog):
    step, reason = UNTRACEABLE[name]
    with caplog.at_level(logging.WARNING):
        graph, is_compiled = results(step, True)
    assert not is_compiled
    assert torch.equal(graph, results(step, False)[0])
    assert len(caplog.messages) == 1 and reason in caplog.messages[0]
    with pytest.raises(ConfigError, match="compile is True"):
        captured(step, required=True)[1]()


CHANGED_OUTSIDE = {
    "attribute": (lambda h: h.weight, lambda h: setattr(h, "weight", h.weight + 1)),
    "class_attribute": (lambda h: h.rate, lambda h: setattr(h, "rate", h.rate + 1)),
    "on_the_class": (lambda h: h.rate, lambda h: setattr(Holder, "rate", h.rate + 1)),
    "through_the_class": (lambda h: Holder.rate, lambda h: setattr(Holder, "rate", h.rate + 1)),
    "global": (lambda h: COUNT, lambda h: globals().update(COUNT=COUNT + 1)),
    "in_a_global": (lambda h: SETTINGS["scale"], lambda h: SETTINGS.update(scale=3)),
    "dictionary": (lambda h: h.table["scale"], lambda h: h.table.update(scale=5.0)),
    "array": (lambda h: h.array[0], lambda h: h.array.fill(4)),
    "buffer": (lambda h: h.probs, lambda h: setattr(h, "probs", h.probs + 1)),
    "data": (lambda h: h.probs, lambda h: setattr(h.probs, "data", h.probs + 1)),
}


@pytest.mark.parametrize("name", CHANGED_OUTSIDE)
def test_step_is_traced_again_when_python_state_that_it_read_changes(name):
    read, change = CHANGED_OUTSIDE[name]

    def step(holder):
        holder.out.add_(read(holder))

    graph, is_compiled = results(step, True, change)
    assert is_compiled
    assert torch.equal(graph, results(step, False, change)[0])


def test_graph_stays_when_other_state_changes_or_tensors_change_in_place():
    def change(holder):
        holder.history.append(1)
        holder.weight = float("2")
        holder.probs.mul_(2)

    def step(holder):
        holder.out.add_(holder.probs * holder.weight + torch.tensor(1.0).add_(1))

    graph, is_compiled = results(step, True, change)
    assert is_compiled
    assert torch.equal(graph, results(step, False, change)[0])


def test_refusal_inside_no_grad_leaves_gradients_on():
    _, call = captured(torch.no_grad()(lambda h: h.out.sum().item()))
    call()
    assert not call.is_compiled and torch.is_grad_enabled()


def test_tracing_frees_temporaries_as_eager_code_does():
    freed = []

    def step():
        reference = StorageWeakRef((torch.ones(4) * 2).untyped_storage())
        freed.append(reference.expired())
        return []

    trace(step)
    assert freed == [True]


def test_tracing_changes_nothing():
    holder, call = captured(lambda h: h.out[1].add_(torch.rand(6)))
    state = torch.get_rng_state()
    call.trace()
    assert not holder.out.any()
    assert torch.equal(torch.get_rng_state(), state)


def test_summaries_come_out_of_a_graph_with_fresh_values():
    def step(holder):
        summary.histogram("all", holder.out.add_(1))
        summary.scalar("mean", holder.out)
        summary.scalar("fixed", 7)
        summary.histogram("twice", holder.out * 2)

    _, call = captured(step)
    call()
    items = []
    with summary._recording_to(items.append):
        call()
    assert call.is_compiled
    values = {item.name: torch.as_tensor(item.value).max().item() for item in items}
    assert values == {"all": 2, "mean": 2, "fixed": 7, "twice": 4}


def test_each_shape_gets_a_graph_until_there_are_too_many():
    holder = Holder()
    mode = CaptureMode(True)
    call = Captured("it", lambda _, data: holder.out.add_(data.sum()), holder, Stream(0), mode)
    for size in range(1, MAX_GRAPHS + 2):
        assert call.is_compiled
        call(None, torch.ones(size))
        call(None, -2 * torch.ones(size))
    assert not call.is_compiled
    assert holder.out[0, 0] == -sum(range(1, MAX_GRAPHS + 2))


def test_failing_compiler_leaves_eager_code(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no such header")

    monkeypatch.setattr(cpu, "Program", fail)
    outputs, is_compiled = results(lambda holder: holder.out.add_(1), True)
    assert not is_compiled and outputs[-1, 0, 0] == 3
    assert "no such header" in caplog.text


def test_step_that_reads_an_iterator_runs_eagerly_and_misses_no_item():
    holder, call = captured(lambda h: h.out.fill_(next(h.counter)))
    holder.counter = itertools.count(5)
    call()
    assert not call.is_compiled and holder.out[0, 0] == 5


def test_error_in_the_tracer_leaves_eager_code_and_one_line(monkeypatch, caplog):
    monkeypatch.setattr("alf_like._capture.graph.trace", lambda function: {}["no such key"])
    outputs, is_compiled = results(lambda holder: holder.out.add_(1), True)
    assert not is_compiled and outputs[-1, 0, 0] == 3
    assert caplog.messages == ["Running the step eagerly: tracing failed ('no such key')."]


@pytest.mark.parametrize("required", [False, True])
def test_error_of_the_step_itself_is_raised_as_it_is(required, caplog):
    _, call = captured(lambda h: h.out @ h.probs, required=required)
    call.trace()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        call()
    assert not caplog.messages


def test_graph_that_fails_at_once_is_taken_back_and_left_to_eager_code(monkeypatch, caplog):
    def run_then_fail(program, run=cpu.Program.__call__):
        run(program)
        raise cpu.GraphFault("a call failed")

    def step(holder):
        holder.out.add_(torch.rand(6))

    monkeypatch.setattr(cpu.Program, "__call__", run_then_fail)
    outputs, is_compiled = results(step, True)
    assert not is_compiled and torch.equal(outputs, results(step, False)[0])
    assert len(caplog.messages) == 1 and "a call failed" in caplog.text


def test_module_that_the_step_imports_is_imported_whole_and_outside_the_trace(monkeypatch):
    def step(holder):
        import lazily_imported

        holder.out.add_(lazily_imported.TABLE * lazily_imported.SIZE)

    source = "import torch; TABLE = torch.ones(6); SIZE = int(TABLE[0])"
    Path("lazily_imported.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    outputs, is_compiled = results(step, True)
    assert is_compiled and outputs[-1, 0, 0] == 3
    del sys.modules["lazily_imported"]


def test_tracing_leaves_no_hook_on_a_class_or_a_module():
    classes = Holder, nn.Module, torch.no_grad
    before = [dict(vars(kind)) for kind in classes]
    results(torch.no_grad()(lambda h: h.out.add_(torch.relu(h.probs).sum().item())), True)
    assert [dict(vars(kind)) for kind in classes] == before
    assert type(torch) is type(sys) and sys.gettrace() is None


def test_flag_that_a_step_sets_is_set_when_it_first_runs_and_not_ahead_of_time():
    holder, call = captured(lambda h: setattr(h, "weight", 7.0) or h.out.add_(1))
    call.trace()
    assert holder.weight == 2
    for _ in range(2):
        call()
        assert holder.weight == 7
        holder.weight = 0.0
    assert call.is_compiled and holder.out[0, 0] == 2


def test_step_follows_autocast_around_it():
    holder, call = captured(lambda h: h.out[:, :4].copy_(h.probs @ h.probs.T))
    call()
    with torch.autocast("cpu", torch.bfloat16):
        call()
        assert torch.equal(holder.out[:, :4], (holder.probs @ holder.probs.T).float())


def changing(calls, first=0, state=None, is_changed=lambda number: True):
    """Whether each call is compiled, if `weight` changes before it. And then the state."""
    holder, call = captured(lambda h: h.out.add_(h.weight))
    holder.weight = float(sum(map(is_changed, range(first))) % 2)
    if state is not None:
        call.load_state_dict(state)
        call.note_resumed()
    compiled = []
    for number in range(first, first + calls):
        holder.weight = (holder.weight + is_changed(number)) % 2
        call()
        compiled.append(call.is_compiled)
    return compiled, call.state_dict()


def test_value_that_keeps_changing_ends_in_eager_code(caplog):
    assert changing(10)[0] == [True] * (MAX_CHANGES + 1) + [False] * (9 - MAX_CHANGES)
    assert "'weight' of Holder, which keeps changing" in caplog.text


def test_value_that_changes_now_and_then_stays_compiled(monkeypatch):
    monkeypatch.setattr("alf_like._capture.graph_cache._CALLS_TO_REPAY", 3)
    assert all(changing(30, is_changed=lambda number: number % 3 == 0)[0])


@pytest.mark.parametrize("stop", [1, 3, MAX_CHANGES + 1])
def test_resumed_step_falls_back_at_the_same_call(stop):
    before, state = changing(stop)
    assert before + changing(10 - stop, stop, state)[0] == changing(10)[0]


def test_shapes_that_came_before_a_resume_count():
    def fed(sizes, state=None):
        holder = Holder()
        step = lambda _, data: holder.out.add_(data.sum())  # noqa: E731
        call = Captured("it", step, holder, Stream(0), CaptureMode(True))
        if state:
            call.load_state_dict(state)
        for size in sizes:
            call(None, torch.ones(size))
        return call.state_dict()

    state = fed(range(1, MAX_GRAPHS + 1))
    assert fed([1], state)["is_compiled"] and not fed([MAX_GRAPHS + 1], state)["is_compiled"]


INVALID = {
    "multinomial": (lambda p: torch.multinomial(p, 1), "row of zeros"),
    "bernoulli": (lambda p: torch.bernoulli(p - 0.05), "outside 0 to 1"),
    "normal": (lambda p: torch.normal(p, p - 0.05), "negative deviation"),
    "argument": (lambda p: distributions.Normal(p, p).entropy(), "Normal distribution"),
    "sample": (lambda p: distributions.LogNormal(0, 1).log_prob(p), "LogNormal distribution"),
}


@pytest.mark.parametrize("name", INVALID)
def test_graph_stops_on_what_eager_code_refuses(name):
    function, message = INVALID[name]
    for enabled, error in ((False, (RuntimeError, ValueError)), (True, TrainingError)):
        holder, call = captured(lambda h: h.out.copy_(function(h.probs)), enabled)
        call()
        holder.probs[1] = 0
        with pytest.raises(error, match=message if enabled else None):
            call()


def test_callbacks_of_the_garbage_collector_are_no_part_of_the_step():
    def count_collections(_phase, _info):
        global COUNT
        COUNT += 1

    _, call = captured(lambda h: h.out.add_(len([[] for _ in range(10_000)])))
    gc.callbacks.append(count_collections)
    try:
        call()
    finally:
        gc.callbacks.remove(count_collections)
    assert call.is_compiled


def test_index_out_of_range_names_the_step_and_the_way_to_its_line():
    holder, call = captured(lambda h: h.out.add_(h.probs[h.out[:, 0].long()]))
    call()
    holder.out.fill_(4)
    with pytest.raises(TrainingError, match=r"in the step, an index.*compile = False"):
        call()
