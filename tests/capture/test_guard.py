"""A change in Python gives eager code's weights, or a stop that names the line."""

import argparse
import collections
import contextvars
import dataclasses
import functools
import io
import queue
import types
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from python_state import WAYS
from suite import Killed, assert_equal_trees, kill, on_classic_control, train_with_hook
from torch import nn

import alf_like
from alf_like import AlgStep, ConfigError, LossInfo, TrainingError
from alf_like._capture import cpu
from alf_like._capture.graph_cache import MAX_CHANGES
from alf_like._capture.step import Captured, CaptureMode
from alf_like._capture.trace import interpreter
from alf_like.core._streams import Stream
from alf_like.optimizers import SGD

# What only the backstop sees.
HIDDEN = {"file", "default_argument", "reloaded_function", "order_of_a_dictionary", "builtin"}
HIDDEN |= {"shared_memory"}
UNTRACEABLE = "row_of_a_database"


@alf_like.configurable
class Gained(alf_like.OnPolicyAlgorithm):
    read = None

    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.add_optimizer(optimizer := SGD(0.1))
        self.optimizers = (optimizer,)

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros_like(time_step.prev_action))

    def train_step(self, batch):
        return LossInfo((self.net(batch.observation) - 1).square().sum(-1) * Gained.read(self))


GAINED = """TrainerConfig.algorithm_ctor = @Gained
    create_environment.env_name = 'CartPole-v1'
    create_environment.num_parallel_environments = 1
"""


def train(root, name, changes_at=(8,), **settings):
    Gained.read, change = WAYS[name]()
    actions = dict.fromkeys(changes_at, lambda trainer: change(trainer.algorithm))
    return train_with_hook(root, GAINED, actions, **{"num_iterations": 20} | settings)


@pytest.mark.parametrize("name", [name for name in WAYS if name not in {*HIDDEN, UNTRACEABLE}])
@pytest.mark.quick_cases(14)
def test_change_that_the_quick_check_sees_is_followed_and_stays_compiled(name):
    assert train("compiled", name, compile=True).compiled
    assert runs.log("compiled").count("Tracing the update again") == 1
    train("eager", name)
    assert_equal_trees(runs.saved("compiled"), runs.saved("eager"), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", sorted(HIDDEN))
def test_hidden_change_stops_the_run_names_the_line_and_is_not_saved(name):
    with pytest.raises(TrainingError, match=r"test_guard\.py:\d+ \(`return LossInfo.*gives mul"):
        train("run", name, compile=True, num_checkpoints=4)
    status = runs.status("run")
    assert (status["state"], status["checkpoint_iteration"]) == ("failed", 5)


def test_state_that_changes_by_being_read_is_refused_at_the_start():
    with pytest.raises(ConfigError, match=r"compile is True.*'database'"):
        train("run", UNTRACEABLE, compile=True)
    assert not Path("run").exists()


def test_backstop_also_runs_between_checkpoints(monkeypatch):
    monkeypatch.setattr("alf_like._capture.graph_cache._BACKSTOP_SHARE", 1e6)
    with pytest.raises(TrainingError, match="no longer does what it was compiled from"):
        train("run", "file", compile=True, num_iterations=10**6)
    assert runs.status("run")["iteration"] == 63


def test_visible_change_does_not_cover_up_a_hidden_one():
    (hidden, hide), (visible, show) = WAYS["file"](), WAYS["namespace"]()
    Gained.read = lambda m: hidden(m) * visible(m)
    with pytest.raises(TrainingError, match=r"0\.0 in place of 1\.0"):
        train_with_hook("run", GAINED, {4: hide, 8: show}, num_iterations=20, compile=True)


def test_hidden_change_before_the_first_run_is_simply_followed():
    train("compiled", "file", ["start"], compile=True)
    train("eager", "file", ["start"])
    assert_equal_trees(runs.saved("compiled"), runs.saved("eager"))


def test_tensor_that_a_cache_has_made_anew_is_no_change():
    table = functools.lru_cache(1)(lambda size: torch.arange(size).exp()[1:])
    Gained.read = lambda m: table(3).sum()
    actions = {"every": lambda trainer: table(5)}
    run = train_with_hook("run", GAINED, actions, num_iterations=4, num_checkpoints=2, compile=True)
    assert run.compiled and run.state == "finished"


def test_backstop_leaves_none_of_its_zeros_in_a_cache():
    table = functools.lru_cache(1)(lambda size: torch.ones(size).exp())
    Gained.read = lambda m: table(2).mean() + table(3).mean()
    assert train_with_hook("run", GAINED, {}, num_iterations=4, compile=True).compiled
    assert torch.equal(table(3), torch.ones(3).exp())


def test_backstop_changes_no_bit(monkeypatch):
    text = on_classic_control("sac")
    rarely = runs.train("rarely", text, num_iterations=8, compile=True)
    monkeypatch.setattr("alf_like._capture.graph_cache._BACKSTOP_SHARE", 1e6)
    monkeypatch.setattr("alf_like._capture.graph_cache._CALLS_PER_LOOK_AT_CLOCK", 1)
    assert runs.train("always", text, num_iterations=8, compile=True).weights_sha256 == (
        rarely.weights_sha256
    )
    assert_equal_trees(runs.saved("always", "training"), runs.saved("rarely", "training"))


TABLE = torch.tensor([1.0, 0.25])
REBINDINGS = {
    "other memory": lambda gain: setattr(gain, "data", torch.tensor(0.25)),
    "another part of the same memory": lambda gain: gain.set_(gain.untyped_storage(), 1, ()),
    "swapped": lambda gain: torch.utils.swap_tensors(gain, torch.tensor(0.25)),
    "moved by its storage": lambda gain: gain.share_memory_().fill_(0.25),
}


@pytest.mark.parametrize("name", REBINDINGS)
def test_tensor_that_gets_other_memory_is_followed(name):
    for root, compile in {"compiled": True, "eager": False}.items():
        gain = torch.empty(()).set_(TABLE.clone().untyped_storage(), 0, ())
        Gained.read = lambda m, gain=gain: gain
        actions = {3: lambda trainer, gain=gain: REBINDINGS[name](gain)}
        train_with_hook(root, GAINED, actions, num_iterations=6, compile=compile)
        assert gain == 0.25
    assert runs.log("compiled").count("Tracing the update again") == 1
    assert_equal_trees(runs.saved("compiled"), runs.saved("eager"), rtol=1e-5, atol=1e-5)


def test_change_is_seen_in_an_object_that_is_touched_on_every_call():
    counter = argparse.Namespace(gain=1.0, count=0)
    Gained.read = lambda m: counter.gain

    def count(trainer):
        counter.count += 1
        counter.gain = 0.25 if counter.count >= 150 else counter.gain

    train_with_hook("run", GAINED, {"every": count}, num_iterations=151, compile=True)
    assert "Tracing the update again, since 'gain' of Namespace" in runs.log("run")


@pytest.mark.parametrize(("keeps_the_first", "expected"), [(True, 1), (False, 2)])
def test_step_that_keeps_its_data_keeps_the_real_values(keeps_the_first, expected):
    kept = argparse.Namespace(data=None)

    def step(variant, data):
        if kept.data is None or not keeps_the_first:
            kept.data = data

    captured = Captured("the step", step, nn.Module(), Stream(0), CaptureMode(True))
    for number in (1.0, 2.0):
        captured(None, torch.tensor([number]))
    captured.graphs.verify()
    assert kept.data.item() == expected


def reading_a_queue():
    numbers = queue.Queue()
    for number in range(1, 99):
        numbers.put(1 / number)
    return lambda m: numbers.get()


def reading_a_file():
    lines = io.StringIO("\n".join(str(1 / number) for number in range(1, 99)))
    return lambda m: float(lines.readline())


def passing_a_value_through_grad():
    holder = torch.zeros(())

    def read(m):
        before, holder.grad = holder.grad, m.net[0].bias.detach().sum()
        return 1.0 if before is None else before

    return read


def indexing_with_a_list_of_tensors():
    index, table = torch.tensor(0), torch.rand(1, 9, generator=torch.Generator().manual_seed(0))
    return lambda m: table[:, [index.add_(1), 0]].sum()


def under_torch_compile():
    return torch.compile(lambda m: m.net[0].bias.detach().cos().sum(), backend="eager")


@pytest.mark.parametrize(
    "make",
    [
        reading_a_queue,
        reading_a_file,
        passing_a_value_through_grad,
        indexing_with_a_list_of_tensors,
        under_torch_compile,
    ],
)
def test_tracing_uses_up_nothing_of_a_step_that_a_graph_cannot_stand_for(make, monkeypatch):
    # torch.compile turns this off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    for root, compile in {"auto": "'auto'", "eager": False}.items():
        Gained.read = make()
        train_with_hook(root, GAINED, {}, num_iterations=6, compile=compile)
    assert_equal_trees(runs.saved("auto"), runs.saved("eager"), rtol=1e-5, atol=1e-5)


def test_edit_of_a_pandas_series_is_followed():
    series = pytest.importorskip("pandas").Series([1.0, 2.0])
    Gained.read = lambda m: float(series.to_numpy()[0])
    actions = {3: lambda trainer: series.iloc.__setitem__(0, 0.25)}
    train_with_hook("run", GAINED, actions, num_iterations=6, compile=True)
    assert "Tracing the update again" in runs.log("run")


@alf_like.configurable
class Switching(Gained):
    def rollout_step(self, time_step, state):
        assert not self.net.training
        self.net.train()
        return super().rollout_step(time_step, state)


@pytest.mark.parametrize("compile", [False, True])
def test_acting_starts_in_evaluation_mode_whatever_it_or_a_callback_leaves(compile):
    Gained.read = lambda m: 1.0
    text = f"{GAINED}TrainerConfig.algorithm_ctor = @Switching"
    actions = {"every": lambda trainer: trainer.algorithm.train()}
    train_with_hook("run", text, actions, num_iterations=8, compile=compile)
    assert "again" not in runs.log("run") and "eagerly" not in runs.log("run")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: setattr(m.optimizers[0], "weight_decay", 0.1), "'weight_decay'"),
        (lambda m: m.net[0].register_forward_hook(lambda *_: None), "net.0._forward_hooks"),
        (lambda m: m.net[0].bias.register_hook(lambda _: None), "net.0.bias._backward_hooks"),
        (lambda m: m.optimizers[0].lr.value.fill_(0.5), "the value of lr/"),
        (lambda m: m.engine.draw(), "engine"),
        (lambda m: m.own.param_groups[0].update(lr=0.5), "own"),
    ],
)
def test_resume_is_not_called_exact_after_a_change_that_no_checkpoint_holds(change, name):
    Gained.read = lambda m: 1.0
    text = f"{GAINED}TrainerConfig.algorithm_ctor = @WithTorchsObjects"
    for num_iterations in (4, 6):
        actions = {2: lambda trainer: change(trainer.algorithm)}
        train_with_hook("run", text, actions, num_iterations=num_iterations)
    (resume,) = runs.status("run")["inexact_resumes"]
    assert any(name in reason for reason in resume["reasons"])


@alf_like.configurable
class WithTorchsObjects(Gained):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.engine = torch.quasirandom.SobolEngine(2)
        self.own = torch.optim.SGD([torch.zeros(1)], lr=1.0)


@alf_like.configurable
class Exploring(Gained):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.args = argparse.Namespace(epsilon=1.0)
        self.num_ones = nn.Buffer(torch.zeros(()))

    def rollout_step(self, time_step, state):
        action = (torch.rand(1) < self.args.epsilon).long()
        self.num_ones.add_(action.sum())
        return AlgStep(action)


def test_compiled_acting_stops_exploring_when_a_callback_says_so():
    Gained.read = lambda m: 1.0
    actions = {8: lambda trainer: setattr(trainer.algorithm.args, "epsilon", 0)}
    text = f"{GAINED}TrainerConfig.algorithm_ctor = @Exploring\nTrainerConfig.unroll_length = 5"
    train_with_hook("run", text, actions, num_iterations=20, compile=True)
    assert runs.saved("run")["weights"]["num_ones"] == 8 * 5
    assert "Tracing acting again, since 'epsilon' of Namespace has changed" in runs.log("run")
    assert "eagerly" not in runs.log("run")


@alf_like.configurable
class Annealed(Gained):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.gain = 1.0
        self.declare_state("gain")

    def train_iter(self):
        self.gain = 1.5 - self.gain
        return super().train_iter()


def test_value_that_keeps_changing_goes_eager_at_the_same_update_after_a_resume():
    Gained.read = lambda m: m.gain
    text = f"""{GAINED}TrainerConfig.algorithm_ctor = @Annealed
        TrainerConfig.stop_metric = 'train/Metrics/EnvironmentSteps'
        TrainerConfig.stop_above = 100"""
    settings = {"num_iterations": 10**4, "compile": "'auto'"}
    unbroken = runs.train("unbroken", text, **settings)
    assert not unbroken.compiled and runs.log("unbroken").count("keeps changing") == 1
    with pytest.raises(Killed):
        actions = {3: lambda trainer: trainer.request_checkpoint(), 5: kill}
        train_with_hook("broken", text, actions, **settings)
    assert train_with_hook("broken", text, {}, **settings).weights_sha256 == unbroken.weights_sha256
    assert runs.status("broken")["exact_resume"]
    with pytest.raises(ConfigError, match=r"compile is True.*'gain' of Annealed, which keeps"):
        runs.train("required", text, num_iterations=20, compile=True)


class Box:
    def __init__(self, content):
        self.content = content

    @property
    def shown(self):
        return self.content


@dataclasses.dataclass(slots=True)
class Slotted:
    content: object


def in_attribute(make, name="content"):
    def hold(content):
        holder = make(content)
        return lambda: getattr(holder, name), lambda new: setattr(holder, "content", new)

    return hold


def in_item(make, key):
    def hold(content):
        holder = make(content)
        return lambda: holder[key], lambda new: holder.__setitem__(key, new)

    return hold


def in_closure(content):
    def put(new):
        nonlocal content
        content = new

    return lambda: content, put


def in_partial(content):
    get = functools.partial(lambda content: content, content=content)
    return get, lambda new: get.keywords.update(content=new)


def in_global(content):
    module = types.ModuleType("settings")
    exec("def get(): return content", vars(module))
    module.content = content
    return module.get, lambda new: setattr(module, "content", new)


def in_context(content):
    variable = contextvars.ContextVar("content", default=content)
    return variable.get, variable.set


def having(kind):
    def make(content):
        holder = kind()
        holder.content = content
        return holder

    return make


HOLDERS = [
    in_attribute(Box),
    in_attribute(Box, "shown"),
    in_attribute(Slotted),
    in_attribute(having(argparse.Namespace)),
    in_attribute(having(types.SimpleNamespace)),
    in_attribute(having(nn.Module)),
    in_attribute(having(lambda: types.ModuleType("settings"))),
    in_attribute(having(lambda: type("Settings", (), {}))),
    in_attribute(having(lambda: type("Table", (dict,), {})())),
    in_item(lambda content: [0, content], 1),
    in_item(lambda content: {"key": content}, "key"),
    in_item(lambda content: collections.OrderedDict(key=content), "key"),
    in_item(lambda content: collections.UserDict(key=content), "key"),
    in_item(lambda content: collections.deque([content]), 0),
    in_item(lambda content: np.array([content, None], object), 0),
    in_closure,
    in_partial,
    in_global,
    in_context,
]


def chain(holders, number):
    """`number` in the last of `holders`, which is in the one before it, and so on."""
    return functools.reduce(lambda inner, hold: hold(inner), reversed(holders), number)


def opened(link, depth):
    for _ in range(depth):
        link = link[0]()
    return link


@pytest.fixture
def without_a_compiler(monkeypatch):
    class Interpreted:
        draws = repeats = False

        def __init__(self, trace, stream):
            self._run = interpreter(trace.calls, {})

        def __call__(self):
            return self._run() or []

    monkeypatch.setattr(cpu, "Program", Interpreted)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    holders=st.lists(st.sampled_from(HOLDERS), min_size=1, max_size=4),
    changes=st.lists(st.none() | st.tuples(st.integers(0, 3), st.integers(1, 3)), max_size=8),
)
def test_any_nesting_of_holders_and_any_changes_give_eager_codes_result(
    without_a_compiler, holders, changes
):
    assert_follows(holders, changes)


def test_each_kind_of_holder_passes_on_a_change_within_it(without_a_compiler):
    for holder in HOLDERS:
        assert_follows([holder, in_closure], [(1, 2), (0, 3)])


def assert_follows(holders, changes):
    top, total, expected = chain(holders, 1.0), torch.zeros(()), 0.0
    depth = len(holders)
    step = lambda *_: total.add_(opened(top, depth))  # noqa: E731
    call = Captured("the step", step, nn.Module(), Stream(0), CaptureMode(True))
    for change in [None, *changes]:
        if change is not None:  # Everything from one level down is replaced.
            level, number = change[0] % depth, float(change[1])
            opened(top, level)[1](chain(holders[level + 1 :], number))
        call()
        expected += opened(top, depth)
        assert total.item() == expected
    call.graphs.verify()
    assert call.is_compiled or sum(change is not None for change in changes) > MAX_CHANGES
