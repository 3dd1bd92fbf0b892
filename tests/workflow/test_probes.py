"""The probes on tiny set-ups. `python -m benchmarks probes` runs them on the examples, in full."""

import ctypes
from pathlib import Path

import pytest
import runs
from planted import PLANTED
from suite import ALGORITHMS, on_classic_control
from toy_images import GRAPH_SAC
from toy_supervised import NUMBERED

import alf_like
from alf_like import ConfigError, probes
from alf_like.algorithms import ActorCriticAlgorithm
from alf_like.bin import probe
from alf_like.workflow._probe import mechanics, subject


@pytest.fixture(autouse=True)
def with_a_small_budget(monkeypatch):
    monkeypatch.setattr(subject, "_MOST_UPDATES", 500)


def bindings(name, *more):
    return runs.bindings("\n".join([on_classic_control(name), *more]))


def test_a_sound_algorithm_passes_every_check_and_nothing_is_left_behind():
    more = ALGORITHMS["a2c"].memory(8), "TrainerConfig.data_transformer_ctor = @RewardScaling"
    results = probes.run(gin_params=bindings("a2c", *more, "RewardScaling.scale = 0.01"))
    assert [(r.check, r.outcome) for r in results] == [(c, "passed") for c in probes.CHECKS], (
        results
    )
    assert not list(Path().iterdir())


@pytest.mark.parametrize("fault", PLANTED)
@pytest.mark.quick_cases(2)
def test_a_planted_fault_is_caught_and_named(fault):
    name, binding, check, words = PLANTED[fault]
    probes.assert_passes(check, gin_params=bindings(name))
    with pytest.raises(AssertionError, match=f"(?s){check} +FAILED.*{words}"):
        probes.assert_passes(check, gin_params=bindings(name, "import planted", binding))


def test_a_support_and_a_target_period_for_another_task_are_no_faults():
    more = "CategoricalQHead.min_value = -100", "CategoricalQHead.max_value = 0"
    given = bindings("rainbow", *more, "DqnAlgorithm.target_update_period = 8000")
    probes.assert_passes("time_limit", gin_params=given, allow_skip=False)
    with pytest.raises(AssertionError, match=r"skipped.*no network has one"):
        probes.assert_passes("memory", gin_params=given, allow_skip=False)


@alf_like.configurable
class Forgetful(ActorCriticAlgorithm):
    def rollout_step(self, time_step, state):
        return super().rollout_step(time_step, self.initial_state(len(time_step.reward)))

    def predict_step(self, time_step, state):
        return super().predict_step(time_step, self.initial_state(len(time_step.reward)))


@alf_like.configurable
class Undeclared(ActorCriticAlgorithm):
    count = 0

    def train_step(self, batch):
        self.count += 1
        info = super().train_step(batch)
        return info._replace(loss=info.loss | {"value": info.loss["value"] / self.count})


@alf_like.configurable
class Enclosed(ActorCriticAlgorithm):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        sign = ctypes.c_double(1)
        self.read, self.flip = lambda: sign.value, lambda: setattr(sign, "value", -sign.value)

    def train_step(self, batch):
        info = super().train_step(batch)
        return info._replace(loss={name: self.read() * loss for name, loss in info.loss.items()})

    def after_train_iter(self, experience, rollout_info):
        self.flip()


@pytest.mark.parametrize(
    ("kind", "check", "words"),
    [
        ("Forgetful", "memory", "does not carry the cue"),
        ("Undeclared", "resume", "'count' changes in training but is not saved"),
        ("Enclosed", "compiled", "a Hyperparameter"),
    ],
)
def test_a_fault_of_memory_resuming_or_compiling_is_named(kind, check, words, monkeypatch):
    monkeypatch.setattr(subject, "_MOST_UPDATES", 100)
    more = [
        f"TrainerConfig.algorithm_ctor = @{kind}",
        *[ALGORITHMS["a2c"].memory(8)] * (check == "memory"),
    ]
    (result,) = probes.run(gin_params=bindings("a2c", *more), checks=[check])
    assert result.outcome == "failed" and words in result.advice, result


def test_an_algorithm_that_needs_its_own_task_has_only_its_mechanics_checked(monkeypatch):
    monkeypatch.setattr(mechanics, "_RESUMED_UPDATES", 4)
    first, last = probes.run(gin_params=runs.bindings(GRAPH_SAC), checks=["constant", "resume"])
    assert first.outcome == "skipped" and "alf_like/Segmentation-v0" in first.detail
    assert last.outcome == "passed"
    with pytest.raises(ConfigError, match="probe is for reinforcement learning"):
        probes.run(gin_params=runs.bindings(NUMBERED))


def test_the_command_exits_with_1_at_the_first_rung_that_fails(capsys):
    flags = [f"--gin_param={binding}" for binding in bindings("a2c", "Adam.lr = 0")]
    with pytest.raises(SystemExit, match="1"):
        probe.main([*flags, "--checks=constant,action"])
    shown = capsys.readouterr().out
    assert "No weight changes" in shown
    assert shown.endswith("mend the failure above first\n0 passed, 1 failed, 1 skipped\n")
