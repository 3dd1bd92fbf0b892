"""Phases of supervised runs, and a supervised phase before RL."""

from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from suite import Killed, on_toy, train_with_hook
from torch.nn import functional
from toy_supervised import NUMBERED, assert_resumes_in_mid_epoch, interrupted_at

import alf_like
from alf_like import ConfigError, LossInfo, Prediction
from alf_like.algorithms import DqnAlgorithm
from alf_like.data.sources.arrays import arrays
from alf_like.optimizers import Adam
from alf_like.trainers import _interrupts, _live

# 45 samples train, in 6 batches and 3 updates an epoch.
PHASES = f"""{NUMBERED}TwoLayers.is_noisy = True
    TrainerConfig.gradient_accumulation_steps = 2
    TrainerConfig.phases = [@head/Phase(), @all/Phase()]
    head/Phase.num_epochs = 2
    head/Phase.frozen = ['body']
    head/Phase.optimizer = @head/Adam()
    head/Adam.lr = @head/LinearScheduler()
    LinearScheduler.progress_type = 'percent'
    head/LinearScheduler.schedule = [(0, 0), (0.5, 0.3), (1, 0)]
    all/Phase.num_epochs = 2
    all/Phase.optimizer = @all/Adam()
    all/Adam.lr = @all/LinearScheduler()
    all/LinearScheduler.schedule = [(0, 0.06), (1, 0)]
"""
both_paths = pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])


def states(text, moments, **settings):
    found = {}

    def keep(moment):
        return lambda t: found.update(
            {moment: {k: v.clone() for k, v in t.algorithm.state_dict().items()}}
        )

    return train_with_hook("run", text, {m: keep(m) for m in moments}, **settings), found


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@both_paths
def test_each_phase_has_its_frozen_modules_a_fresh_optimizer_and_its_schedule(compiles):
    settings = {"update_counter_every_mini_batch": True, "summary_interval": 1}
    run, found = states(PHASES, ["start", 2, 4], compile=compiles, **settings)
    assert (run.iteration, run.updates, run.compiled) == (4, 12, compiles)
    assert changed(found["start"], found[2]) == {"head.weight", "head.bias"}
    assert changed(found[2], found[4]) == found[4].keys()
    assert runs.saved("run", "training")["shared"]["learner"]["optimizers"]["main"]["count"] == 6
    events = runs.events("run/train")
    rates = {t: {s: float(v) for s, v in events[t]} for t in events if t.startswith("lr/")}
    assert rates == {
        "lr/head": pytest.approx(dict(enumerate([0, 0.1, 0.2, 0.3, 0.2, 0.1], 1))),
        "lr/all": pytest.approx(dict(enumerate([0.06, 0.05, 0.04, 0.03, 0.02, 0.01], 7))),
    }


@both_paths
def test_resume_is_exact_within_each_phase_and_between_them(compiles):
    assert_resumes_in_mid_epoch(PHASES, [2, 6, 7], compile=compiles, evaluate=True)


def test_a_damaged_checkpoint_takes_the_run_back_into_the_phase_before():
    unbroken = runs.train("unbroken", PHASES)
    for update in (4, 8):
        with interrupted_at(update), pytest.raises(SystemExit):
            runs.train("broken", PHASES)
    Path("broken/checkpoints/ckpt-2/policy.pt").write_bytes(b"")
    assert runs.train("broken", PHASES).weights_sha256 == unbroken.weights_sha256
    assert "Skipping a checkpoint" in runs.log("broken")


def test_resume_is_exact_with_loader_workers_and_random_augmentation():
    text = f"{PHASES}TrainerConfig.data_ctor = @Jittered\nJittered.count = 64"
    assert_resumes_in_mid_epoch(text, [2, 7], num_loader_workers=2)
    assert runs.train("alone", text).weights_sha256 == runs.status("broken")["weights_sha256"]


def test_a_live_change_in_mid_epoch_is_made_again_at_the_same_update_after_a_kill(monkeypatch):
    monkeypatch.setattr(_interrupts, "_TICK_SECONDS", 0)
    monkeypatch.setattr(_live, "_SETTLE_SECONDS", 0)

    def train(root):
        with interrupted_at(10, lambda: Path(root, "live.gin").write_text("all/Adam.lr = 0")):
            return runs.train(root, PHASES)

    unbroken = train("unbroken")
    with interrupted_at(12, Killed), pytest.raises(Killed):
        train("broken")
    assert runs.status("broken")["checkpoint_iteration"] is None
    assert runs.train("broken", PHASES).weights_sha256 == unbroken.weights_sha256
    assert unbroken.weights_sha256 != runs.train("plain", PHASES).weights_sha256


def test_more_epochs_continue_a_finished_run_and_other_frozen_modules_do_not():
    runs.train("run", PHASES)
    with pytest.raises(ConfigError, match="cannot take these changes"):
        runs.train("run", f"{PHASES}all/Phase.num_epochs = 3\nall/Phase.frozen = ['head']")
    with pytest.raises(ConfigError, match="that phase is over"):
        runs.train("run", f"{PHASES}head/Phase.num_epochs = 3")
    assert runs.train("run", f"{PHASES}all/Phase.num_epochs = 3").iteration == 5
    again = runs.train("again", "all/Phase.num_epochs = 1", gin_file="run/configured.gin")
    assert again.iteration == 3 and "reinforcement" not in runs.log("again")


def test_what_phases_leave_unused_is_named():
    runs.train("run", f"{PHASES}SGD.lr = 0.5", num_iterations=1)
    assert "before phase 'head' is over" in runs.log("run")
    assert "SGD.lr has no effect: every phase has an optimizer" in runs.log("run")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("all/Phase.frozen = ['boddy']", "no 'boddy' to freeze. Did you mean 'body'"),
        ("head/Phase.frozen = ['body', 'head']", "freezes every weight"),
        ("head/Phase.num_epochs = None", "'head' is not the last"),
        ("all/Phase.num_epochs = None", "follows 'percent' of the budget"),
    ],
)
def test_a_mistake_in_any_phase_is_refused_before_the_first(text, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", PHASES + text)
    assert not Path("run").exists()


class Cloning(alf_like.SupervisedAlgorithm):
    def __init__(self, observation_spec, action_spec, q_network):
        super().__init__(observation_spec, action_spec)
        self.q_network, self.scale = q_network, torch.nn.Parameter(torch.ones(()))
        self.add_optimizer(Adam(0.05))

    def predict(self, inputs):
        return Prediction(self.scale * self.q_network(inputs)[0])

    def train_step(self, batch):
        return LossInfo(functional.cross_entropy(self.predict(batch.inputs).output, batch.targets))


@alf_like.configurable
class ClonedDqn(DqnAlgorithm):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.cloning = Cloning(observation_spec, action_spec, self.q_network)


@alf_like.configurable
def cues():
    right = np.arange(40) % 2
    return arrays(np.stack([2.0 * right - 1, 0 * right], 1), right)


BEFORE_RL = f"""{on_toy("dqn", "Cue")}
    TrainerConfig.algorithm_ctor = @ClonedDqn
    TrainerConfig.data_ctor = @cues
    TrainerConfig.phases = [@clone/Phase(), @rl/Phase()]
    clone/Phase.algorithm = 'cloning'
    clone/Phase.num_epochs = 3
    clone/Phase.mini_batch_size = 10
    rl/Phase.frozen = ['q_network.encoder']
    TrainerConfig.num_env_steps = 50
"""


@both_paths
def test_a_supervised_phase_precedes_rl(compiles):
    run, found = states(BEFORE_RL, ["start", 3, "end"], compile=compiles, evaluate=True)
    cloned, learned = changed(found["start"], found[3]), changed(found[3], found["end"])
    assert {"cloning.scale", "q_network.encoder.layers.0.weight"} <= cloned
    assert {n for n in learned if n.startswith("q_network")} == {
        "q_network.head.weight",
        "q_network.head.bias",
    }
    assert "cloning.scale" not in learned and run.compiled == compiles
    assert [(step, float(v)) for step, v in runs.events("run/eval")["eval/test_acc"]][-1] == (
        3,
        100,
    )
    assert run.eval["Metrics/AverageReturn"] == 1 and runs.status("run")["best"]["iteration"] > 3
    assert "eagerly" not in runs.log("run")


@both_paths
def test_resume_is_exact_from_a_supervised_phase_into_rl(compiles):
    assert_resumes_in_mid_epoch(BEFORE_RL, [2, 9, 12], compile=compiles)


def test_data_that_the_supervised_child_was_not_built_for_is_refused():
    with pytest.raises(ConfigError, match=r"'cloning' was built for .* \[\(1, 8, 8\), \(10,\)\]"):
        runs.train("run", f"{BEFORE_RL}TrainerConfig.data_ctor = @digits")


def test_check_tries_every_phase(monkeypatch):
    calls = []
    for kind in (Cloning, ClonedDqn):
        monkeypatch.setattr(kind, "after_update", lambda self: calls.append(type(self)))
    runs.check([], runs.bindings(BEFORE_RL), "run")
    assert calls == [Cloning, ClonedDqn] and not Path("run").exists()
