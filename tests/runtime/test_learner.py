"""What the learner promises to the author of an algorithm."""

from pathlib import Path

import pytest
import runs
import torch
from suite import train_with_hook
from torch import nn

import alf_like
from alf_like import AlgStep, ConfigError, LossInfo, TrainingError, Window
from alf_like.optimizers import SGD, Adam

both_paths = pytest.mark.parametrize("compiles", [False, True], ids=["eager", "traced"])


class Scalars(alf_like.Algorithm):
    """Two weights that start at 1, under plain gradient descent with a rate of 0.1."""

    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.a, self.b = (nn.Parameter(torch.ones(())) for _ in range(2))
        self.declare()

    def declare(self):
        self.add_optimizer(SGD(0.1), [self.a], losses=["a"])
        self.add_optimizer(SGD(0.1), [self.b], losses=["b"])

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros_like(time_step.prev_action))

    def train_step(self, batch):
        return LossInfo({"a": self.a * self.b, "b": 3 * self.a * self.b})


def train(base=alf_like.OnPolicyAlgorithm, text="", settings=None, **members):
    """Train `Scalars` with some members replaced, on episodes of 3 steps, and return it."""
    kind = type("Probe", (Scalars, base), members | {"__module__": __name__})
    globals()["Probe"] = alf_like.configurable(kind)
    found = {}
    text = f"""TrainerConfig.algorithm_ctor = @Probe
        create_environment.env_name = 'toy_envs:Constant-v0'
        create_environment.env_kwargs = {{'length': 3}}
        create_environment.num_parallel_environments = 1
        {text}"""
    actions = {"end": lambda trainer: found.update(algorithm=trainer.algorithm)}
    train_with_hook("run", text, actions, **{"num_iterations": 1} | (settings or {}))
    return found["algorithm"]


@both_paths
def test_each_optimizer_follows_its_own_loss_at_the_old_weights(compiles):
    probe = train(settings={"compile": compiles})
    assert (probe.a.item(), probe.b.item()) == pytest.approx((0.9, 0.7))


@both_paths
def test_skipped_period_leaves_weights_and_moments_alone(compiles):
    def declare(self):
        self.add_optimizer(SGD(0.1), [self.a], losses=["a"])
        self.add_optimizer(SGD(0.1, momentum=0.5), [self.b], losses=["b"], period=3)

    probe = train(
        declare=declare,
        train_step=lambda self, batch: LossInfo({"a": self.a, "b": self.b}),
        settings={"compile": compiles, "num_iterations": 7},
    )
    assert (probe.a.item(), probe.b.item()) == pytest.approx((0.3, 1 - 0.1 - 0.15))


def counting(self, batch):
    """The weight `a` falls by 0.1 for each step that carries loss."""
    return LossInfo({"a": self.a * batch.valid.sum() * torch.ones_like(batch.reward), "b": self.b})


@both_paths
@pytest.mark.parametrize(
    ("base", "window"),
    [
        (alf_like.OnPolicyAlgorithm, Window()),
        (alf_like.OffPolicyAlgorithm, Window(1, bootstraps=False)),
        (alf_like.OffPolicyAlgorithm, Window(2)),
        (alf_like.OffPolicyAlgorithm, Window(4, burn_in=2)),
    ],
)
def test_ten_episodes_of_three_steps_carry_thirty_losses(base, window, compiles):
    is_on_policy = base is alf_like.OnPolicyAlgorithm
    epochs = "TrainerConfig.whole_replay_buffer_training = True\nTrainerConfig.mini_batch_size = 3"
    settings = {"compile": compiles, "num_iterations": 4, "unroll_length": 10}
    probe = train(
        base, "" if is_on_policy else epochs, settings, window=window, train_step=counting
    )
    assert runs.status("run")["env_steps"] == 30
    assert probe.a.item() == pytest.approx(1 - 30 * 0.1, abs=1e-4)


def test_fillers_and_the_algorithms_own_mask_drop_out_of_the_mean():
    def train_step(self, batch):
        steps = torch.arange(8.0).unsqueeze(1)  # Steps 3 and 7 are fillers.
        return LossInfo({"a": self.a * steps, "b": self.b}, mask=steps != 0)

    probe = train(train_step=train_step, settings={"unroll_length": 8})
    assert probe.a.item() == pytest.approx(1 - 0.1 * (1 + 2 + 4 + 5 + 6) / 5)


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (
            lambda p, r: {"a": p.a, "bb": p.b},
            "no optimizer follows the loss 'bb'. Did you mean 'b'",
        ),
        (lambda p, r: {"a": p.a}, "optimizer 'b' follows"),
        (lambda p, r: {"a": p.a * r.unsqueeze(-1), "b": p.b}, r"must be \(8, 1\)"),
        (lambda p, r: {"a": p.a * r[:2], "b": p.b}, r"must be \(8, 1\)"),
    ],
)
def test_misshapen_losses_are_named(losses, message):
    with pytest.raises(ConfigError, match=message):
        train(train_step=lambda self, batch: LossInfo(losses(self, batch.reward)))


@both_paths
@pytest.mark.parametrize(
    ("poison", "message"),
    [(torch.log, "the loss 'a' is nan"), (lambda x: (x * (x > 0)).sqrt(), "the gradient of 'a'")],
)
def test_non_finite_update_stops_the_run_and_poisons_nothing(poison, message, compiles):
    def train_step(self, batch):
        return LossInfo({"a": 2 * self.a + 1e-9 * poison(self.a - 0.5), "b": self.b})

    settings = {"compile": compiles, "num_iterations": 9, "num_checkpoints": 9}
    with pytest.raises(TrainingError, match=f"{message}.* update 4"):
        train(train_step=train_step, settings=settings)
    status = runs.status("run")
    assert status["state"] == "failed" and message in status["error"]
    assert runs.saved("run")["weights"]["a"].item() == pytest.approx(0.4)
    assert torch.load("run/nonfinite_batch.pt")["time_step/observation"].shape == (9, 1, 1)


@both_paths
def test_unroll_with_grad_differentiates_the_weights_that_acted(compiles):
    def rollout_step(self, time_step, state):
        action = torch.zeros_like(time_step.prev_action)
        return AlgStep(action, info=(self.a * self.b).expand(len(action)))

    probe = train(
        alf_like.OffPolicyAlgorithm,
        settings={"unroll_with_grad": True, "unroll_length": 3, "compile": compiles},
        rollout_step=rollout_step,
        train_step=lambda self, batch: LossInfo({"a": 5 * self.a}),
        after_train_iter=lambda self, experience, info: LossInfo({"b": info}),
    )
    # The update halves `a` first, but the unroll's gradient for `b` is the `a` of before.
    assert (probe.a.item(), probe.b.item()) == pytest.approx((0.5, 0.9))


@both_paths
def test_prepare_batch_runs_eagerly_before_each_update(compiles):
    def prepare_batch(self, batch):
        return batch._replace(rollout_info=torch.full((), self.a.item()))

    probe = train(
        alf_like.OffPolicyAlgorithm,
        settings={"unroll_length": 2, "num_updates_per_train_iter": 3, "compile": compiles},
        prepare_batch=prepare_batch,
        train_step=lambda self, batch: LossInfo({"a": self.a * batch.rollout_info, "b": self.b}),
    )
    assert probe.a.item() == pytest.approx(0.9**3)


@both_paths
def test_train_iter_can_be_overridden(compiles):
    def train_iter(self):
        experience = self.unroll().experience()
        return sum(
            self.train_from_unroll(experience._replace(rollout_info=torch.tensor(k)))
            for k in (1.0, 2.0)
        )

    probe = train(
        settings={"compile": compiles},
        train_iter=train_iter,
        train_step=lambda self, batch: LossInfo({"a": self.a * batch.rollout_info, "b": self.b}),
    )
    assert probe.a.item() == pytest.approx(0.7)
    assert runs.status("run")["updates"] == 2


def test_weights_still_train_after_code_assigns_to_their_data():
    def after_update(self):
        self.a.data = self.a.data + 1

    probe = train(
        after_update=after_update,
        train_step=lambda self, batch: LossInfo({"a": self.a, "b": self.b}),
        settings={"num_iterations": 3},
    )
    assert probe.a.item() == pytest.approx(1 + 3 * 0.9)


def test_undeclared_python_state_draws_a_warning_and_declared_state_is_saved():
    def declare(self):
        Scalars.declare(self)
        self.declared, self.forgotten = [], 0
        self.declare_state("declared")

    def after_train_iter(self, experience, rollout_info):
        self.declared.append(len(self.declared))
        self.forgotten += 1

    members = {"declare": declare, "after_train_iter": after_train_iter}
    train(settings={"num_iterations": 2}, **members)
    assert runs.log("run").count("changes in training") == 1
    assert "'forgotten' changes in training" in runs.log("run")
    assert train(settings={"num_iterations": 3}, **members).declared == [0, 1, 2]


@both_paths
def test_training_sees_the_recurrent_state_that_acting_had(compiles):
    """The state counts the steps of the episode, and is compared with a count in the batch."""

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros_like(time_step.prev_action), state + 1, info=state)

    def train_step(self, batch):
        wrong = (batch.state != batch.rollout_info) | (
            batch.time_step.is_first() != (batch.state == 0)
        )
        return LossInfo({"a": self.a * wrong, "b": self.b * (batch.initial_state > 0).any()})

    probe = train(
        alf_like.OffPolicyAlgorithm,
        settings={"unroll_length": 5, "num_iterations": 4, "compile": compiles},
        initial_state=lambda self, size: torch.zeros(size),
        rollout_step=rollout_step,
        train_step=train_step,
    )
    assert (probe.a.item(), probe.b.item()) == pytest.approx((1.0, 0.6))


def test_loss_without_a_gradient_is_refused():
    with pytest.raises(ConfigError, match=r"follows \['b'\], which has no gradient"):
        train(train_step=lambda self, batch: LossInfo({"a": self.a, "b": batch.reward}))


def test_child_and_parent_step_only_on_losses_that_reach_them():
    def declare(self):
        self.child = alf_like.Algorithm(self.observation_spec, self.action_spec)
        self.child.norm = nn.BatchNorm1d(1)
        self.child.add_optimizer(Adam())
        self.add_optimizer(Adam())

    def after_train_iter(self, experience, rollout_info):
        return LossInfo(self.child.norm(experience.observation.flatten(0, 1)).sum())

    settings = {"num_iterations": 2, "num_updates_per_train_iter": 5, "unroll_length": 2}
    probe = train(
        alf_like.OffPolicyAlgorithm,
        "",
        settings,
        declare=declare,
        after_train_iter=after_train_iter,
    )
    optimizers = runs.saved("run", "training")["shared"]["learner"]["optimizers"]
    assert {name: int(state["count"]) for name, state in optimizers.items()} == {
        "main": 10,
        "child.main": 2,
    }
    assert probe.child.norm.num_batches_tracked == 2
    assert "WARNING" not in runs.log("run")


def test_optimizer_that_no_loss_reaches_draws_a_warning():
    def declare(self):
        self.add_optimizer(SGD(0.1), [self.b], losses=["modle"])
        self.add_optimizer(SGD(0.1))

    train(declare=declare, after_train_iter=lambda self, *_: LossInfo({"model": self.b}))
    assert "No loss has reached the parameters of optimizer 'modle'" in runs.log("run")


def with_attribute(name, make):
    def declare(self):
        Scalars.declare(self)
        setattr(self, name, make(self))

    return declare


def scale_in_place(self, time_step, state):
    time_step.observation.float().mul_(100)
    return Scalars.rollout_step(self, time_step, state)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"declare": with_attribute("heads", lambda _: [nn.Linear(2, 2)])}, "heads.weight holds"),
        ({"declare": with_attribute("_", lambda p: p.declare_state("cuont"))}, "'cuont'"),
        ({"rollout_step": scale_in_place}, "rollout_step changes its time step"),
        ({"predict_step": lambda *_: AlgStep(torch.zeros(()))}, r"predict_step returned .* \(\)"),
        ({"defaults": {"Adam.lrr": 1}}, "Did you mean 'lr'"),
        ({"defaults": {"TrainerConfig.evaluate": False}}, "they can set: .*unroll_length"),
    ],
)
def test_mistakes_in_an_algorithm_are_refused_before_training(members, message):
    with pytest.raises(ConfigError, match=message):
        train(**members)
    assert not Path("run").exists()


def test_with_a_burn_in_a_loss_of_ambiguous_length_is_refused():
    def train_step(self, batch):
        return LossInfo({"a": self.a * batch.reward[1:], "b": self.b})

    with pytest.raises(ConfigError, match=r"has shape \(2, 64\)"):
        train(
            alf_like.OffPolicyAlgorithm,
            "",
            {"unroll_length": 4},
            window=Window(burn_in=1),
            train_step=train_step,
        )


def test_module_left_in_evaluation_mode_stays_so():
    def train_step(self, batch):
        return LossInfo({"a": self.a * self.dropout(torch.ones(())), "b": self.b})

    declare = with_attribute("dropout", lambda _: nn.Dropout(1.0).eval())
    assert train(declare=declare, train_step=train_step).a.item() == pytest.approx(0.9)


@both_paths
def test_freezing_in_mid_run_takes_effect_and_survives_a_resume(compiles):
    def after_train_iter(self, experience, rollout_info):
        if self.a < 0.85:
            self.b.requires_grad_(False)

    for budget in (4, 6):
        probe = train(
            settings={"num_iterations": budget, "compile": compiles},
            train_step=lambda self, batch: LossInfo({"a": self.a, "b": self.b}),
            after_train_iter=after_train_iter,
        )
        assert (probe.a.item(), probe.b.item()) == pytest.approx((1 - budget / 10, 0.8))


def test_hidden_state_that_changes_draws_a_warning():
    def after_update(self):
        self.hidden[0].weight.add_(1)

    @alf_like.configurable
    class Counting(alf_like.data.DataTransformer):
        def observe(self, time_step):
            self.num_seen = len(time_step.reward)

        def forward(self, time_step):
            return time_step

    declare = with_attribute("hidden", lambda _: [nn.Linear(1, 1).requires_grad_(False)])
    train(
        text="TrainerConfig.data_transformer_ctor = @Counting",
        declare=declare,
        after_update=after_update,
    )
    assert "algorithm's attribute 'hidden.weight' changes" in runs.log("run")
    assert "transformer's attribute 'links.0.num_seen' changes" in runs.log("run")
