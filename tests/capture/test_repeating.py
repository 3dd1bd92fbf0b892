"""Compiled loops: a step that repeats, the draws within it, and `ops.scan`."""

import functools
import types

import pytest
import runs
import torch
from suite import on_classic_control, train_with_hook
from torch import nn

import alf_like
from alf_like import ops, summary
from alf_like._capture import cpu
from alf_like._capture.cpu import draws
from alf_like._capture.step import Captured, CaptureMode
from alf_like._capture.tracer import trace
from alf_like.algorithms import DqnAlgorithm
from alf_like.core._streams import Stream


def captured(function, compiles=True, stream=None):
    mode = CaptureMode(compiles, required=compiles)
    return Captured("it", lambda *_: function(), nn.Module(), stream or Stream(5), mode)


def graph_of(step):
    (graph,) = step.graphs._graphs.values()
    return graph


def many_draws():
    """Odd sizes leave a spare normal number, and 16 is where torch changes its method."""
    return [
        *(torch.rand(700), torch.rand(3, dtype=torch.float64), torch.empty(5).uniform_(-3, 2)),
        *(torch.randn(size) for size in (1, 15, 3, 16, 37)),
        *(torch.randn(20, dtype=torch.float64), torch.normal(2.0, 3.0, (18,))),
        *(torch.randint(-4, 9, (11,)), torch.empty(7).exponential_(2.0)),
        *(torch.dropout(torch.ones(size), 0.3, True) for size in (3, 1001)),
    ]


def test_a_graph_draws_what_torch_draws_without_calling_it():
    ours, torchs = Stream(3), Stream(3)
    program = cpu.Program(trace(many_draws), ours)
    assert program.draws and program.repeats
    for _ in range(5):
        with torchs:
            torch.testing.assert_close(program(), many_draws(), rtol=1e-5, atol=1e-5)
    assert torch.equal(ours.state, torchs.state)


@pytest.mark.parametrize("why", ["no routine", "another generator"])
def test_other_draws_are_left_to_torch(why, monkeypatch):
    if why == "another generator":
        monkeypatch.setattr(draws, "literal", lambda value, dtype: f"float({value + 1})")
    totals = []
    for compiles in (False, True):
        total = torch.zeros(4)
        draw = torch.randperm if why == "no routine" else torch.rand
        captured(lambda: total.add_(draw(4) + torch.rand(4)), compiles).repeat(9)  # noqa: B023
        totals.append(total)
    torch.testing.assert_close(*totals)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_repeated_step_stops_at_its_flag_and_summarizes_every_pass(compiles):
    count, goes_on, items = torch.zeros(()), torch.tensor(True), []

    def step():
        count.add_(1)
        goes_on.copy_(count != 30)
        summary.scalar("count", count.clone())
        summary.scalar("constant", 7)

    call = captured(step, compiles)
    with summary._recording_to(items.append):
        assert (call.repeat(10, None, goes_on), call.repeat(100, None, goes_on)) == (10, 20)
    found = {"count": [], "constant": []}
    for kind, name, value in items:
        found[name] += value if kind == "scalars" else [float(value)]
    assert found == {"count": list(range(1, 31)), "constant": [7] * 30}
    assert len(items) < 20 or not compiles


def test_a_change_in_python_between_two_loops_is_followed():
    total, gain = torch.zeros(()), [1]
    call = captured(lambda: total.add_(gain[0]))
    call.repeat(50)
    gain[0] = 100
    call.repeat(50)
    assert total == 5050


def test_a_fault_in_a_late_pass_stops_the_loop():
    index, out, table = torch.zeros(1, dtype=torch.int64), torch.zeros(1), torch.arange(20.0)
    call = captured(lambda: (out.copy_(table[index]), index.add_(1)))
    with pytest.raises(Exception, match="an index is out of range"):
        call.repeat(50)
    assert (out, index) == (19, 20)


class Kept(torch.autograd.Function):
    """It keeps a tensor where autograd does not see it."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x.clone()
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.x * grad


class Cells(nn.Module):
    """Each method gives a step for `scan`. The state is a pair."""

    def __init__(self):
        super().__init__()
        self.lstm, self.norm, self.unused = nn.LSTMCell(3, 3), nn.BatchNorm1d(3), nn.Linear(1, 1)

    def plain(self):
        def step(x, state):
            state = self.lstm(x, state)
            return {"out": state[0], "best": state[1].argmax(1)}, state

        return step

    def swapping(self):
        return lambda x, state: (x, (state[1], Kept.apply(self.lstm(x, state)[0])))

    def normalizing(self):
        return lambda x, state: self.plain()(self.norm(x), state)

    def calling_torch(self):
        return lambda x, state: self.plain()(torch.special.i0(x), state)

    def drawing(self):
        return lambda x, state: self.plain()(x + torch.rand(4, 3), state)

    def with_earlier_result(self):
        shift = self.lstm.bias_hh[:3].exp()
        return lambda x, state: self.plain()(x + shift, state)

    def counting(self):
        count = 0

        def step(x, state):
            nonlocal count
            count += 1
            return self.plain()(x * count, state)

        return step

    def collecting(self):
        seen = []

        def step(x, state):
            seen.append(x)
            return self.plain()(x + seen[0], state)

        return step

    def iterating(self):
        numbers = iter(range(1000))
        return lambda x, state: self.plain()(x * next(numbers), state)

    def remembering(self):
        def step(memory, x, state):
            memory.last, earlier = x, memory.last
            return self.plain()(x + earlier, state)

        return functools.partial(step, types.SimpleNamespace(last=0))

    def adding_in_place(self):
        total = torch.zeros(4, 3)
        return lambda x, state: self.plain()(total.add_(x).clone(), state)

    def writing_its_state(self):
        def step(x, state):
            first = state[0] * 1
            with torch.no_grad():
                state[1].mul_(0.5)
            return first + x, (first + state[1].detach(), x + 0)

        return step

    def nested(self):
        def step(x, state):
            _, state = ops.scan(self.plain(), state, x.expand(8, 4, 3))
            return state[0], state

        return step


def results_of(kind, compiles, length=9, twice=False):
    """Outputs, gradients and statistics, and the step that has computed them."""
    torch.manual_seed(0)
    cells, inputs = Cells(), torch.randn(length, 4, 3, requires_grad=True)
    start = tuple(torch.randn(4, 3, requires_grad=True) for _ in range(2))
    sources, found = [inputs, *start, *cells.parameters()], torch.zeros(20_000)

    def step():
        outputs, state = ops.scan(getattr(cells, kind)(), start, inputs)
        leaves = [*(outputs.values() if isinstance(outputs, dict) else [outputs]), *state]
        loss = sum(leaf.sin().sum() for leaf in leaves if leaf.requires_grad)
        if twice:
            loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
        gradients = torch.autograd.grad(loss, sources, allow_unused=True)
        parts = [*leaves, *(torch.tensor(-1) if g is None else g for g in gradients)]
        flat = torch.cat([part.detach().float().flatten() for part in (*parts, *cells.buffers())])
        found[: len(flat)] = flat

    call = captured(step, compiles)
    call.repeat(2)
    return found, call


def has_loop(call):
    return any(c.operation.namespace == "alf_like_loop" for c in graph_of(call)._trace.calls)


LOOPS = ["plain", "swapping", "normalizing", "calling_torch"]
COPIES = ["drawing", "with_earlier_result", "counting", "collecting"]
COPIES += ["iterating", "remembering", "adding_in_place", "writing_its_state"]
SLOW = {"nested", "calling_torch", "collecting", "iterating", "with_earlier_result"}


@pytest.mark.parametrize(
    "kind", runs.slow_unless([*LOOPS, *COPIES, "nested"], lambda kind: kind not in SLOW)
)
def test_a_scan_gives_the_values_and_gradients_of_a_plain_loop(kind):
    (expected, _), (found, call) = (results_of(kind, compiles) for compiles in (False, True))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert has_loop(call) == (kind not in COPIES)
    assert graph_of(call).difference() is None


@pytest.mark.slow
def test_a_scan_has_gradients_of_gradients():
    expected, found = (results_of("plain", compiles, twice=True)[0] for compiles in (False, True))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_scan_is_traced_once_whatever_its_length():
    (_, short), (found, long) = (results_of("plain", True, length) for length in (9, 300))
    assert len(graph_of(short)._trace.calls) == len(graph_of(long)._trace.calls)
    torch.testing.assert_close(found, results_of("plain", False, 300)[0], rtol=1e-3, atol=1e-3)


def test_state_that_the_loss_does_not_use_gets_no_gradient():
    weight, spare, found = (
        torch.ones(3).requires_grad_(),
        torch.ones(3).requires_grad_(),
        torch.zeros(4),
    )

    def one_pass(x, state):  # The root of 0 has no finite gradient.
        return x * state[0], (state[0] * weight, (state[0] * 0 * spare).sqrt())

    def step():
        outputs, _ = ops.scan(one_pass, (torch.ones(3), torch.zeros(3)), torch.ones(9, 3))
        gradient, unused = torch.autograd.grad(outputs.sum(), [weight, spare], allow_unused=True)
        found[:3], found[3] = gradient, unused is None

    (call := captured(step))()
    assert has_loop(call) and found.tolist() == [36, 36, 36, 1]


@alf_like.configurable
class Scanning(DqnAlgorithm):
    def summed(self, reward, total):
        return total, total + reward

    def train_step(self, batch):
        sums, _ = ops.scan(self.summed, torch.zeros(()), batch.reward.flatten())
        summary.scalar("sum", sums[-1])
        return super().train_step(batch)


def test_the_step_of_a_scan_can_be_a_method_of_the_algorithm():
    found = []
    actions = {"end": lambda trainer: found.append(has_loop(trainer._parts.learner.update))}
    text = f"{on_classic_control('dqn')}TrainerConfig.algorithm_ctor = @Scanning"
    train_with_hook("run", text, actions, num_iterations=1, compile=True)
    assert found == [True]


def test_an_eager_scan_is_a_running_sum():
    sums, last = ops.scan(lambda x, total: (total + x,) * 2, torch.zeros(()), torch.arange(5.0))
    assert (sums.tolist(), last) == ([0, 1, 3, 6, 10], 10)
    with pytest.raises(ValueError, match=r"one length above 0, not \[2, 3\]"):
        ops.scan(lambda x, state: (x, state), (), (torch.zeros(2), torch.zeros(3)))
