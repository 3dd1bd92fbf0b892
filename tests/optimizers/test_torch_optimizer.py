import copy
import functools
import inspect
import io
import math
import random

import numpy as np
import pytest
import runs
import torch
from pretend_gpu import pretend_gpu
from ranks import on_ranks
from suite import assert_resumes_exactly, on_classic_control, train_with_hook
from torch import nn
from torch.testing import assert_close
from toy_supervised import NUMBERED, TwoLayers, assert_resumes_in_mid_epoch

import alf_like
from alf_like import ConfigError, LossInfo, Prediction, TrainingError
from alf_like.algorithms import DqnAlgorithm, PPOAlgorithm
from alf_like.core.schedulers import LinearScheduler, Progress, StepScheduler
from alf_like.core.specs import TensorSpec
from alf_like.data.sources.arrays import arrays
from alf_like.optimizers import SGD, Adam, Part, SplitOptimizer, TorchOptimizer
from alf_like.optimizers._assignment import Declaration, assign_parameters
from alf_like.trainers import _interrupts, _live

CLASSES = [
    name
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and name not in ("Optimizer", "LBFGS", "SparseAdam")
]
BATCHES = torch.randn(12, 8, 3, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    """Its parameters are all matrices, unless it has biases. Odd steps leave `side` out."""

    def __init__(self, has_biases=True):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.side, self.last = (
            nn.Linear(*sizes, bias=has_biases) for sizes in ((3, 4), (4, 4), (4, 1))
        )

    def forward(self, inputs, step=0):
        hidden = self.first(inputs.to(self.first.weight.dtype)).tanh()
        hidden = hidden if step % 2 else self.side(hidden)
        return (self.last(hidden)[:, 0] - inputs.sum(1)).square().mean()


def group_of(rule, model):
    (group,) = assign_parameters(model, [Declaration("main", rule, model, None, None, 1)])
    return group


def train(group, model, steps):
    for step in steps:
        for hyperparameter in group.optimizer._hyperparameters("").values():
            hyperparameter.follow(Progress(iteration=step))
        gradient = group.gradient(model(BATCHES[step], step), False)
        with torch.no_grad():
            group.apply(gradient, None)


def plain_loop(optimizer, model, before_step=lambda step: None):
    for step, inputs in enumerate(BATCHES):
        optimizer.zero_grad()
        model(inputs, step).backward()
        before_step(step)
        optimizer.step()


def resumed(first_rule, second_rule, model):
    """Half of the steps with each rule, and a checkpoint between them."""
    train(group := group_of(first_rule, model), model, range(6))
    torch.save(group.state_dict(), file := io.BytesIO())
    group = group_of(second_rule, model)
    group.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(group, model, range(6, 12))
    return model


def assert_equal(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


class Homemade(torch.optim.Optimizer):
    """Keeps state in all places, keeps and changes gradients, and replaces `.data`."""

    def __init__(self, params, lr=0.05, shape=math.sqrt):
        super().__init__(params, {"lr": lr / 3, "shape": shape, "travelled": 0.0})
        self.count, self.noise = 0, random.Random(0)
        self.sizes = {p: p.numel() for group in self.param_groups for p in group["params"]}

    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["lr"] *= 0.9
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                move = p.grad + state.get("previous", 0) * (state.get("mood") == "keen")
                state["visits"] = state.get("visits", torch.tensor(2**40)) + 1
                state.update(previous=p.grad.mul_(0.5), mood="keen")
                group["travelled"] += move.norm().item()
                rate = group["lr"] / group["shape"](self.count + group["travelled"])
                rate *= self.noise.random() / self.sizes[p]
                p.data = p.data - rate * (1 + state["visits"] % 2) * move


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *((getattr(torch.optim, name), {}) for name in CLASSES),
        (torch.optim.Adam, {"lr": 0.03, "amsgrad": True, "weight_decay": 0.1, "fused": True}),
        (torch.optim.SGD, {"lr": 0.03, "momentum": 0.9, "nesterov": True, "foreach": True}),
        (Homemade, {}),
    ],
    ids=lambda value: getattr(value, "__name__", "-".join(getattr(value, "keys", tuple)())),
)
def test_it_has_the_bits_of_a_plain_loop_across_a_checkpoint(kind, arguments):
    ours, theirs = (Model(has_biases=kind is not torch.optim.Muon) for _ in range(2))
    plain_loop(kind(theirs.parameters(), **arguments), theirs)
    rule = TorchOptimizer(kind, **arguments)
    assert_equal(resumed(rule, rule, ours), theirs)
    assert all(parameter.grad is None for parameter in ours.parameters())


def test_state_keeps_its_own_type_across_a_checkpoint():
    theirs, rule = Model().bfloat16(), TorchOptimizer(torch.optim.NAdam, lr=0.1)
    plain_loop(torch.optim.NAdam(theirs.parameters(), lr=0.1), theirs)
    assert_equal(resumed(rule, rule, Model().bfloat16()), theirs)


def test_a_fused_step_gets_gradients_in_the_layout_of_their_parameters():
    ours, theirs = Model(), Model()
    for model in (ours, theirs):
        model.first.weight.data = model.first.weight.data.T.contiguous().T
    plain_loop(torch.optim.Adam(theirs.parameters(), fused=True), theirs)
    train(group_of(TorchOptimizer(torch.optim.Adam, fused=True), ours), ours, range(12))
    assert_equal(ours, theirs)


def test_settings_of_a_resumed_run_win_over_stored_ones():
    rising = LinearScheduler("iterations", [(0, 0.0), (16, 1.0)])
    first = TorchOptimizer(torch.optim.SGD, lr=0.05, momentum=0.5, weight_decay=rising)
    later = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}
    theirs = Model()
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.05, momentum=0.5)
    settings = optimizer.param_groups[0]
    plain_loop(
        optimizer, theirs, lambda n: settings.update(later if n > 5 else {"weight_decay": n / 16})
    )
    assert_equal(resumed(first, TorchOptimizer(torch.optim.SGD, **later), Model()), theirs)


@pytest.mark.parametrize("is_global", [False, True])
def test_schedules_clipping_and_spared_biases_are_those_of_a_plain_loop(is_global):
    ours, theirs = Model(), Model()
    rule = TorchOptimizer(
        torch.optim.SGD,
        lr=LinearScheduler("iterations", [(0, 0.0), (12, 0.12)]),
        weight_decay=LinearScheduler("iterations", [(0, 1.2), (12, 0.0)]),
        gradient_clipping=0.5,
        clip_by_global_norm=is_global,
        decay_biases_and_norms=False,
    )
    train(group_of(rule, ours), ours, range(12))
    groups = [{"params": [p for p in theirs.parameters() if p.ndim == n]} for n in (2, 1)]
    optimizer = torch.optim.SGD(groups)

    def prepare(step):
        optimizer.param_groups[0].update(lr=step / 100, weight_decay=1.2 - step / 10)
        optimizer.param_groups[1].update(lr=step / 100)
        for tensors in [theirs.parameters()] if is_global else theirs.parameters():
            nn.utils.clip_grad_norm_(tensors, 0.5)

    plain_loop(optimizer, theirs, prepare)
    assert_close(ours.state_dict(), theirs.state_dict())


class NeedsClosure(torch.optim.SGD):
    def step(self, closure=None):
        assert closure is not None, "it looks ahead, and needs a closure"


class KeepsAnObject(torch.optim.SGD):
    def step(self):
        self.state["model"] = nn.Identity()


class HidesItsState(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params := list(params))
        self.step = torch.optim.Adam(params).step


class SwapsWeights(torch.optim.SGD):
    train = eval = lambda self: None


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (torch.optim.LBFGS, {}, "cannot be LBFGS, which needs a closure"),
        (torch.optim.SparseAdam, {}, "cannot be SparseAdam, which needs sparse gradients"),
        (SwapsWeights, {}, r"cannot be SwapsWeights, which swaps the weights in train\(\)"),
        (NeedsClosure, {}, "cannot use NeedsClosure: .*it looks ahead"),
        (KeepsAnObject, {}, "cannot use KeepsAnObject: its state cannot be saved.* Identity"),
        (HidesItsState, {}, "cannot use HidesItsState: after a resume it takes other steps"),
        (torch.optim.Muon, {}, "only supports 2D .* hidden_matrices=True"),
        (torch.optim.SGD, {"momentom": 0.9}, "momentom is no argument of SGD. Did you mean 'mom"),
        (torch.optim.SGD, {"momentum": -1}, "cannot use SGD: .*Invalid momentum"),
        (torch.optim.SGD, {"lr": -1}, "TorchOptimizer.lr must be at least 0"),
        (torch.optim.SGD, {"params": []}, "takes no `params`"),
        (Adam, {}, "cls must be a class that derives from torch.optim.Optimizer"),
        ("Adam", {}, "TorchOptimizer.cls must be"),
        (functools.partial(torch.optim.SGD, lr=2), {}, r"TorchOptimizer\(torch.optim.SGD, lr=2\)"),
    ],
)
def test_what_cannot_work_is_refused_by_name(kind, arguments, message):
    with pytest.raises(ConfigError, match=message):
        group_of(TorchOptimizer(kind, **arguments), Model())


@pytest.mark.parametrize(
    ("make", "form"),
    [
        (lambda: torch.optim.Adam, "torch.optim.Adam"),
        (lambda: functools.partial(torch.optim.SGD, momentum=0.9), "torch.optim.SGD, momentum=0.9"),
        (lambda: torch.optim.Adam(Model().parameters(), lr=0.5), "torch.optim.Adam, lr=0.5"),
    ],
)
def test_torchs_own_forms_get_a_message_with_the_right_one(make, form):
    spec, message = TensorSpec((1,)), rf" cannot .*alf_like.optimizers.TorchOptimizer\({form}\)"
    with pytest.raises(ConfigError, match=f"PPOAlgorithm.optimizer{message}"):
        PPOAlgorithm(spec, spec, optimizer=make())
    with pytest.raises(ConfigError, match=f"add_optimizer's `optimizer`{message}"):
        TwoLayers(spec, spec, make())


def test_an_assignment_that_cannot_take_effect_is_refused():
    with pytest.raises(ConfigError, match=r"Adam\.lr must be at least 0"):
        Adam().lr = -1
    with pytest.raises(ConfigError, match=r"SplitOptimizer\.lr cannot be assigned to"):
        SplitOptimizer([Part(Adam(), ndim=1)]).lr = 0.1
    with pytest.raises(ConfigError, match=r"TorchOptimizer\.weight_decay cannot be assigned to"):
        TorchOptimizer(torch.optim.SGD).weight_decay = 0.1


@alf_like.configurable
class FullBatch(alf_like.SupervisedAlgorithm):
    """Each update is on all of one batch. `follower` shows when the step has been taken."""

    optimizer = None

    def __init__(self, input_spec, target_spec, period=1, poison_at=-1):
        super().__init__(input_spec, target_spec)
        self.model, self.other = Model(has_biases=False), nn.Parameter(torch.ones(()))
        self.register_buffer("follower", self.model.last.weight.detach().clone())
        self.register_buffer("left", torch.tensor(poison_at))
        self.add_optimizer(self.optimizer, [self.model], losses=["model"], period=period)
        self.add_optimizer(Adam(), [self.other], losses=["other"])

    def predict(self, inputs):
        return Prediction(inputs[:, 0])

    def train_step(self, batch):
        other = self.other / (self.left != 1)
        return LossInfo({"model": self.model(batch.inputs, 1), "other": other})

    def after_update(self):
        self.follower.lerp_(self.model.last.weight, 0.5)
        self.left.sub_(1)


@alf_like.configurable
def one_batch():
    return arrays(BATCHES[0].numpy(), np.linspace(0, 1, 8))


def run_full_batch(kind, text="", actions=None, **settings):
    FullBatch.optimizer = kind if isinstance(kind, nn.Module) else TorchOptimizer(kind, lr=0.02)
    text += """
        TrainerConfig.algorithm_ctor = @FullBatch
        TrainerConfig.data_ctor = @one_batch
        split_data.validation_share = 0
        split_data.test_share = 0"""
    settings = {"num_iterations": 8, "mini_batch_size": 8, "compile": True} | settings
    return train_with_hook("run", text, actions or {}, **settings)


def full_batch_loop(kind, updates=8, period=1):
    model = Model(has_biases=False)
    optimizer, follower = kind(model.parameters(), lr=0.02), model.last.weight.detach().clone()
    for update in range(1, updates + 1):
        if update % period == 0:
            optimizer.zero_grad()
            model(BATCHES[0], 1).backward()
            optimizer.step()
        follower.lerp_(model.last.weight.detach(), 0.5)
    return {"follower": follower} | {f"model.{k}": v for k, v in model.state_dict().items()}


def assert_has(weights, expected, tolerance=1e-5):
    assert_close({name: weights[name] for name in expected}, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", runs.slow_unless([*CLASSES, "Homemade"], "Adam".__eq__))
def test_a_compiled_run_has_the_weights_of_a_plain_loop(name):
    kind = getattr(torch.optim, name, Homemade)
    assert run_full_batch(kind).compiled
    assert "Tracing" not in runs.log("run")
    tolerance = 2e-3 if name == "Muon" else 1e-5  # It computes in bfloat16.
    assert_has(runs.saved("run")["weights"], full_batch_loop(kind), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [False, True])
def test_it_steps_only_on_its_turn(compiles):
    run_full_batch(torch.optim.NAdam, "FullBatch.period = 3", compile=compiles)
    assert_has(runs.saved("run")["weights"], full_batch_loop(torch.optim.NAdam, period=3))


@pytest.mark.parametrize("compiles", runs.slow_unless([False, True], bool))
def test_it_takes_no_step_in_an_update_that_is_not_finite(compiles):
    found = []
    actions = {"start": lambda trainer: found.append(trainer.algorithm)}
    with pytest.raises(TrainingError, match="at update 4"):
        run_full_batch(torch.optim.Adam, "FullBatch.poison_at = 4", actions, compile=compiles)
    expected = full_batch_loop(torch.optim.Adam, updates=3)
    del expected["follower"]
    assert_has(found[0].state_dict(), expected)


@pytest.mark.parametrize("is_torchs", runs.slow_unless([False, True], bool))
def test_a_rate_can_be_assigned_before_and_during_a_run(is_torchs):
    optimizer = TorchOptimizer(torch.optim.SGD) if is_torchs else SGD()
    optimizer.lr = 0.02
    stopping = StepScheduler("iterations", [(5, 0.02), (8, 0.0)])
    run_full_batch(optimizer, actions={2: lambda _: setattr(optimizer, "lr", stopping)})
    expected = full_batch_loop(torch.optim.SGD, updates=5)
    del expected["follower"]
    assert_has(runs.saved("run")["weights"], expected)
    assert "'lr.assigned' changes in training but is not saved" in runs.log("run")
    assert "Tracing" not in runs.log("run")


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one_loop_also_after_a_resume():
    for budget in (4, 8):
        found = on_ranks(2, lambda _, n=budget: run_full_batch(Homemade, num_iterations=n))
    assert all(run.compiled for run in found) and runs.status("run")["exact_resume"]
    assert_has(runs.saved("run")["weights"], full_batch_loop(Homemade))


@pytest.mark.slow
def test_on_a_gpu_it_steps_between_the_graphs_and_not_in_their_trial():
    with pretend_gpu():
        assert run_full_batch(torch.optim.SGD, device="'cuda'").compiled
    assert_has(runs.saved("run")["weights"], full_batch_loop(torch.optim.SGD))


RMS_PROP = "TorchOptimizer.cls = @torch.optim.RMSprop\nTorchOptimizer.alpha = 0.9\n"


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [False, True])
def test_sac_resumes_exactly(compiles):
    text = f"""{on_classic_control("sac")}{RMS_PROP}
        SacAlgorithm.actor_update_period = 2
        SacAlgorithm.actor_optimizer = @TorchOptimizer()
        SacAlgorithm.critic_optimizer = @critic/TorchOptimizer()
        critic/TorchOptimizer.lr = @LinearScheduler()
        LinearScheduler.progress_type = 'percent'
        LinearScheduler.schedule = [(0, 0), (1, 0.001)]"""
    assert_resumes_exactly(text, compile=compiles)


@pytest.mark.slow
def test_phases_resume_exactly():
    text = f"""{NUMBERED}{RMS_PROP}
        TwoLayers.optimizer = @TorchOptimizer()
        TrainerConfig.phases = [@head/Phase(), @all/Phase()]
        Phase.num_epochs = 2
        head/Phase.frozen = ['body']
        head/Phase.optimizer = @head/TorchOptimizer()
        head/TorchOptimizer.momentum = 0.5"""
    assert_resumes_in_mid_epoch(text, [3, 12, 15], compile=True)


def test_sparing_the_biases_cannot_change_on_a_resume():
    text = f"{NUMBERED}{RMS_PROP}TwoLayers.optimizer = @TorchOptimizer()\n"
    runs.train("run", text, num_iterations=1)
    with pytest.raises(ConfigError, match=r"(?s)does not fit.*decay_biases_and_norms"):
        runs.train("run", f"{text}TorchOptimizer.decay_biases_and_norms = False", num_iterations=2)


@pytest.mark.slow
def test_a_setting_that_needs_other_state_cannot_change_on_a_resume():
    text = f"{NUMBERED}{RMS_PROP}TwoLayers.optimizer = @TorchOptimizer()\n"
    runs.train("run", text, num_iterations=1)
    with pytest.raises(ConfigError, match=r"(?s)RMSprop/grad_avg' was absent.*centered"):
        runs.train("run", f"{text}TorchOptimizer.centered = True", num_iterations=2)


@pytest.mark.slow
def test_a_rate_from_python_can_change_on_a_resume_of_a_run_with_actors():
    def run(rate, budget):
        optimizer = TorchOptimizer(torch.optim.RMSprop, lr=rate)
        algorithm = functools.partial(DqnAlgorithm, q_optimizer=optimizer)
        settings = {"num_actors": 1, "initial_collect_steps": 8, "evaluate": False}
        alf_like.train(
            algorithm=algorithm,
            env="CartPole-v1",
            num_iterations=budget,
            root_dir="run",
            **settings,
        )
        return runs.saved("run")["weights"]["q_network.head.weight"]

    first, second, third = run(0.01, 4), run(0.0, 8), run(0.01, 12)
    assert torch.equal(first, second) and not torch.equal(second, third)


@pytest.mark.slow
def test_a_live_change_reaches_the_step(monkeypatch):
    monkeypatch.setattr(_live, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(_interrupts, "_TICK_SECONDS", 0)
    text, found = f"{NUMBERED}{RMS_PROP}TwoLayers.optimizer = @TorchOptimizer()", []

    def note(trainer):
        found.append(copy.deepcopy(trainer.algorithm.head.weight))
        if len(found) == 2:
            (trainer.root_dir / "live.gin").write_text("TorchOptimizer.lr = 0")

    train_with_hook("run", text, dict.fromkeys((1, 2, 4), note), num_iterations=4, compile=True)
    assert not torch.equal(found[0], found[1]) and torch.equal(found[1], found[2])
