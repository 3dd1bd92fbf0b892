"""An update on several ranks is the one that a single rank makes on the whole batch."""

import functools
import itertools
from unittest import mock

import pytest
import runs
import torch
from ranks import on_ranks
from suite import SUPERVISED, assert_equal_trees, on_classic_control, train_with_hook
from torch import nn
from toy_images import GRAPH_SAC
from toy_supervised import NUMBERED

import alf_like
from alf_like import AlgStep, Batch, LossInfo, nest, ops
from alf_like.optimizers import SGD

UNCLIPPED = "\nAdam.gradient_clipping = None\nAdam.eps = 1e-3\nTrainerConfig.mini_batch_size = 12\n"
CLASSIFIER = f"""import toy_supervised
    TrainerConfig.data_ctor = @numbered
    {SUPERVISED["classifier"]}"""
SET_UPS = {
    "ppo": on_classic_control("ppo"),
    "sac": on_classic_control("sac") + "SacAlgorithm.actor_update_period = 1",
    "graph_sac": GRAPH_SAC,
    "classifier": CLASSIFIER,
}
SHARES = {1: [slice(0, 12)], 2: [slice(0, 3), slice(3, 12)]}


class Done(BaseException):
    pass


def weights(trainer):
    return {name: value.clone() for name, value in trainer.algorithm.state_dict().items()}


def recorded_batch(text):
    """Twelve windows of real steps, of which some do not count."""
    batches = []

    def record(trainer):
        replay = trainer._parts.stage.replay
        replay.add(trainer.algorithm.unroll())
        batches.append(trainer._parts.agent.with_state(replay.buffer.sample(12)))

    train_with_hook("source", text, {"end": record}, num_iterations=2)
    return batches[0]._replace(valid=batches[0].valid & (torch.arange(12) % 5 != 1))


def fixed_noise(columns):
    """In place of `torch.randn`: a window gets the same numbers on whichever rank it is."""
    calls = itertools.count()

    def noise(shape, **options):
        whole = (shape[0], 12, *shape[2:])
        generator = torch.Generator().manual_seed(next(calls))
        return torch.empty(whole).normal_(generator=generator)[:, columns]

    return mock.patch.object(torch, "randn", noise)


def after_one_update(text, size, update, compiles=False):
    def work(rank):
        found = {}

        def start(trainer):
            found["before"], learner = weights(trainer), trainer._parts.learner
            update(
                functools.partial(learner.step, trainer._parts.stage.batches), SHARES[size][rank]
            )
            assert learner.update.is_compiled == compiles
            found.update(after=weights(trainer), moments=learner.state_dict()["optimizers"])
            raise Done

        with pytest.raises(Done):
            train_with_hook(f"{size}", text, {"start": start}, num_iterations=9, compile=compiles)
        return found

    return on_ranks(size, work)


def assert_matches_one_rank(text, update, compiles=False):
    (alone,) = after_one_update(text, 1, update)
    first, second = after_one_update(text, 2, update, compiles)
    assert any((alone["before"][name] != value).any() for name, value in alone["after"].items())
    assert_equal_trees(first, second)
    assert_equal_trees(first, alone, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "compiles"), [("ppo", False), ("ppo", True), ("sac", False), ("graph_sac", False)]
)
@pytest.mark.quick_cases(2)
def test_an_uneven_split_gives_the_update_of_the_whole_batch(name, compiles):
    text = SET_UPS[name] + UNCLIPPED
    batch = recorded_batch(text)

    def update(step_on, columns):
        with fixed_noise(columns):
            step_on(nest.map_structure(lambda leaf: leaf[:, columns], batch))

    assert_matches_one_rank(text, update, compiles)


@pytest.mark.parametrize("parts", [1, 2], ids=["one batch", "accumulated"])
def test_an_uneven_split_gives_the_classifiers_update(parts):
    inputs = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
    targets = torch.arange(12) % 2

    def update(step_on, rows):
        pieces = zip(inputs[rows].tensor_split(parts), targets[rows].tensor_split(parts))
        step_on([Batch(*piece) for piece in pieces])

    assert_matches_one_rank(CLASSIFIER + UNCLIPPED, update)


@alf_like.configurable
class Spread(alf_like.SupervisedAlgorithm):
    """Its loss is no mean over samples, and `rare` serves only those with the target 0."""

    def __init__(self, input_spec, target_spec, branches=False):
        super().__init__(input_spec, target_spec)
        self.common, self.rare, self.never = (nn.Linear(2, 1) for _ in range(3))
        self.branches = branches
        self.add_optimizer(SGD(0.1, weight_decay=0.5), [self.common, self.never], losses=["main"])
        self.add_optimizer(SGD(0.1), [self.rare], losses=["main"], name="rare")

    def train_step(self, batch):
        output, is_rare = self.common(batch.inputs)[:, 0], batch.targets == 0
        if self.branches and is_rare.any():
            output = output + is_rare * self.rare(batch.inputs)[:, 0]
        elif not self.branches:
            output = output * self.rare(batch.inputs)[:, 0]
        mask = batch.inputs[:, 0] > -0.5
        skew = ops.masked_mean(ops.masked_normalize(output, mask) ** 3, mask)
        return LossInfo(skew.square() + ops.masked_mean(output, mask).exp())


@pytest.mark.parametrize("branches", [True, False], ids=["branching", "compiled"])
def test_gradients_pass_through_global_means_and_reach_what_one_rank_alone_uses(branches):
    inputs = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
    targets = (torch.arange(12) < 9).long()  # The first rank has no 0.
    text = f"""{NUMBERED}
        TrainerConfig.algorithm_ctor = @Spread
        Spread.branches = {branches}"""

    def update(step_on, rows):
        step_on([Batch(inputs[rows], targets[rows])])

    assert_matches_one_rank(text, update, compiles=not branches)


@pytest.mark.parametrize("name", runs.slow_unless(SET_UPS, {"sac", "classifier"}.__contains__))
@pytest.mark.quick_cases(1)
def test_ranks_hold_identical_weights_after_1000_updates(name):
    many = {"num_iterations": 10, "num_updates_per_train_iter": 100, "mini_batch_size": 4}
    settings = {
        "ppo": many | {"num_updates_per_train_iter": 25, "mini_batch_size": 12},
        "classifier": {"num_iterations": 48, "mini_batch_size": 2},
    }.get(name, many)

    def work(_):
        found = []
        hooks = {"end": lambda trainer: found.append(weights(trainer))}
        run = train_with_hook("run", SET_UPS[name], hooks, compile=True, **settings)
        assert run.compiled and run.updates >= 1000, run
        return found[0]

    assert_equal_trees(*on_ranks(2, work))
    assert "WARNING" not in runs.log("run")


@alf_like.configurable
class Unsteady(alf_like.OnPolicyAlgorithm):
    scale = 1.0

    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.weight = nn.Parameter(torch.ones(()))
        self.add_optimizer(SGD(0.1))

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros_like(time_step.prev_action))

    def train_step(self, batch):
        return LossInfo(self.weight * self.scale)


UNSTEADY = "TrainerConfig.algorithm_ctor = @Unsteady\ncreate_environment.env_name = 'CartPole-v1'"


def test_a_nan_on_one_rank_stops_all_before_any_steps():
    def work(rank):
        Unsteady.scale = float("nan") if rank else 1.0
        with pytest.raises(alf_like.TrainingError) as failure:
            runs.train("run", UNSTEADY, num_iterations=3)
        return str(failure.value)

    for message in on_ranks(2, work):
        assert message.startswith("on rank 1, the loss 'main' is nan") and "not applied" in message


@alf_like.configurable
class Occasional(Unsteady):
    def after_train_iter(self, experience, rollout_info):
        return LossInfo(10 * self.weight) if self.scale else None


def test_a_further_loss_that_only_one_rank_has_moves_all():
    def work(rank):
        Unsteady.scale = float(rank)
        runs.train(
            "run", UNSTEADY.replace("Unsteady", "Occasional"), num_iterations=1, unroll_length=2
        )

    on_ranks(2, work)
    assert runs.saved("run")["weights"]["weight"] == pytest.approx(1 - 0.1 * 0.5 - 0.1 * 10)
    assert "differ" not in runs.log("run")


def test_losses_are_logged_as_means_over_ranks_and_drifting_weights_draw_a_warning():
    def work(rank):
        Unsteady.scale = 1.0 + 2 * rank
        hooks = {
            1: lambda trainer: trainer.algorithm.weight.data.add_(rank),
            "end": lambda _: alf_like.summary.scalar("own", 10 * rank),
        }
        train_with_hook("run", UNSTEADY, hooks, num_iterations=1)

    on_ranks(2, work)
    assert [(step, float(loss)) for step, loss in runs.events("run/train")["loss"]] == [(1, 2.0)]
    assert [float(value) for _, value in runs.events("run/train")["own"]] == [5]
    assert "The ranks' weights differ" in runs.log("run")
