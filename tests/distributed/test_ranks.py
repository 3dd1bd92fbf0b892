"""What the ranks of a run share, how they resume, and how they act together."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from ranks import on_rank, on_ranks, signalled
from suite import (
    Killed,
    assert_equal_trees,
    kill,
    on_classic_control,
    on_toy,
    on_twin,
    terminate,
    train_with_hook,
    with_memory_and_transformers,
)
from toy_images import GRAPH_SAC, WARM_START
from toy_supervised import NUMBERED, Jittered, TwoLayers, interrupted_at

import alf_like
from alf_like import ConfigError, Prediction, TrainingError
from alf_like._storage.checkpoints import CheckpointStore
from alf_like.data.sources.arrays import arrays

ALL_FOR_TRAINING = "split_data.validation_share = 0\nsplit_data.test_share = 0\n"


@alf_like.configurable
class AlwaysZero(TwoLayers):
    def predict(self, inputs):
        return Prediction(0 * super().predict(inputs).output + torch.tensor([1.0, 0.0]))


@alf_like.configurable
def five_to_test():
    inputs = np.zeros((12, 2), np.float32)
    return arrays(inputs, np.arange(12) % 2, inputs[:5], np.array([0, 1, 1, 1, 1]))


@pytest.mark.parametrize(("size", "batch"), [(1, 3), (2, 2), (3, 3), (3, 8)])
def test_evaluation_counts_each_sample_once(size, batch):
    text = """TrainerConfig.algorithm_ctor = @AlwaysZero
        TrainerConfig.data_ctor = @five_to_test
        split_data.validation_share = 0"""
    settings = {"num_iterations": 1, "evaluate": True, "mini_batch_size": batch}
    for run in on_ranks(size, lambda _: runs.train("run", text, **settings)):
        assert run.eval["eval/test_acc"] == pytest.approx(20)


def test_each_epoch_has_a_new_order_in_which_the_ranks_share_out_every_sample():
    text = f"{NUMBERED}{ALL_FOR_TRAINING}numbered.count = 100\nTwoLayers.watches = True"

    def work(_):
        TwoLayers.seen = []
        runs.train("run", text, num_iterations=3, mini_batch_size=7)
        return TwoLayers.seen

    first, second = on_ranks(2, work)
    batches = [ours + theirs for ours, theirs in zip(first, second, strict=True)]
    assert [len(batch) for batch in batches] == ([7] * 13 + [9]) * 3
    epochs = np.concatenate(batches).reshape(3, 100).tolist()
    assert all(sorted(epoch) == list(range(100)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert runs.status("run")["samples"] == 300


def test_two_ranks_train_and_measure_a_classifier_as_one_does():
    def work(root):
        return runs.train(root, NUMBERED, num_iterations=3, evaluate=True, mini_batch_size=9)

    alone, (pooled, _) = work("one"), on_ranks(2, lambda _: work("two"))
    assert_equal_trees(runs.saved("one"), runs.saved("two"), rtol=1e-3, atol=1e-4)
    assert pooled.eval["eval/test_loss"] == pytest.approx(alone.eval["eval/test_loss"], rel=1e-3)
    ours, theirs = (runs.events(f"{root}/train")["Metrics/Loss"] for root in ("one", "two"))
    assert [float(v) for _, v in ours] == pytest.approx([float(v) for _, v in theirs], rel=1e-3)
    assert len(list(Path("two/train").glob("events*"))) == 1


def test_a_batch_too_small_to_share_is_refused():
    errors = on_ranks(3, lambda _: runs.train("run", NUMBERED, mini_batch_size=2), raises=True)
    assert all(isinstance(e, ConfigError) and "among 3 ranks" in str(e) for e in errors)
    assert not Path("run").exists()


def test_statistics_counters_and_returns_are_those_of_all_ranks():
    def work(rank):
        text = on_toy("a2c", "Constant", offset=10 * rank - 1, length=1 + rank, terminates=True)
        text += "TrainerConfig.data_transformer_ctor = @ObservationNormalizer"
        found = []
        hooks = {"end": lambda t: found.append(t._parts.agent.transformers.links[0].moments[0])}
        run = train_with_hook("run", text, hooks, num_iterations=2)
        return found[0].mean.item(), found[0].variance.item(), run.env_steps, run.episodes

    # In 12 calls, each of 4 environments has 6 episodes of 1 step, or 4 of 2.
    assert on_ranks(2, work) == [pytest.approx((5, 25, 4 * (6 + 8), 4 * (6 + 4)))] * 2


def test_ranks_have_their_own_environments_and_share_out_the_evaluation():
    settings = {"num_iterations": 1, "evaluate": True, "num_eval_episodes": 5}
    text = on_toy("a2c", "ShortOrLong")
    alone = runs.train("one", text, **settings)
    pooled, _ = on_ranks(2, lambda _: runs.train("two", text, **settings))
    assert pooled.eval["Metrics/AverageReturn"] == alone.eval["Metrics/AverageReturn"]
    on_ranks(2, lambda _: runs.train("run", on_classic_control("dqn"), num_iterations=2))
    first, second = (r["collector"] for r in runs.saved("run", "training")["ranks"])
    assert not first["actor"]["rows"].equal(second["actor"]["rows"])
    assert not first["stream"]["state"].equal(second["stream"]["state"])


PHASES = f"""{NUMBERED}
    TwoLayers.is_noisy = True
    TrainerConfig.phases = [@head/Phase(), @whole/Phase()]
    head/Phase.num_epochs = 8
    head/Phase.frozen = ['body']
    TrainerConfig.gradient_accumulation_steps = 2
"""
RESUMED = {
    "ppo": (with_memory_and_transformers("ppo"), False),
    "r2d2": (with_memory_and_transformers("r2d2"), False),
    "sac": (on_classic_control("sac"), True),
    "graph_sac": (GRAPH_SAC + WARM_START + "GraphSacAlgorithm.replay = 'episodes'", False),
    "frozen_phase": (PHASES, False),
    "sac_on_a_twin": (on_twin("sac"), True),
}


@pytest.mark.parametrize("name", runs.slow_unless(RESUMED, lambda name: "sac" not in name))
@pytest.mark.quick_cases(1)
def test_two_ranks_resume_exactly(name):
    text, compiles = RESUMED[name]
    settings = {"num_iterations": 24, "num_checkpoints": 4, "compile": compiles}

    def train(root, hooks, raises=False):
        return on_ranks(2, lambda _: train_with_hook(root, text, hooks, **settings), raises)

    train("unbroken", {})
    exits = train("broken", {5: on_rank(1, terminate)}, raises=True)
    assert [exit.code for exit in exits] == [143, 143]
    assert runs.status("broken")["checkpoint_iteration"] == 5
    assert all(isinstance(error, Killed) for error in train("broken", {15: kill}, raises=True))
    train("broken", {})
    assert runs.status("broken")["exact_resume"] and "WARNING" not in runs.log("broken")
    for part in ("policy", "training"):
        assert_equal_trees(runs.saved("broken", part), runs.saved("unbroken", part))


def test_two_ranks_resume_exactly_in_mid_epoch_and_one_can_take_over():
    def train(root):
        return runs.train(root, NUMBERED + "TwoLayers.is_noisy = True", num_iterations=2)

    def stopped(root):
        with interrupted_at(3):
            train(root)

    for root in ("broken", "handed over"):
        on_ranks(2, lambda _, root=root: stopped(root), raises=True)
    resumed, _ = on_ranks(2, lambda _: train("broken"))
    unbroken, _ = on_ranks(2, lambda _: train("unbroken"))
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert train("handed over").updates == unbroken.updates
    assert runs.status("handed over")["samples"] == runs.status("unbroken")["samples"]


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_another_number_of_ranks_goes_on_and_says_that_it_is_not_exact(name):
    text = with_memory_and_transformers(name) + "TrainerConfig.clear_replay_buffer = False"
    for number, size in enumerate((2, 3, 1), 1):
        found = on_ranks(size, lambda _, n=number: runs.train("run", text, num_iterations=3 * n))
        assert len({(run.weights_sha256, run.env_steps, run.updates) for run in found}) == 1
    status = runs.status("run")
    assert (status["iteration"], status["exact_resume"], status["num_ranks"]) == (9, False, 1)
    assert "not exact: it was saved with 2 ranks, and goes on with 3." in runs.log("run")
    assert "goes on with 1; the replay of the ranks that have left is dropped" in runs.log("run")


def test_one_ranks_damaged_replay_takes_all_back_to_the_same_checkpoint():
    def train(root, count):
        text = on_classic_control("dqn") + "lr/LinearScheduler.progress_type = 'iterations'"
        hooks = {4: lambda trainer: trainer.request_checkpoint()}
        return on_ranks(2, lambda _: train_with_hook(root, text, hooks, num_iterations=count))[0]

    train("run", 8)
    newest = next(CheckpointStore(Path("run")).readable())
    chunk = [chunk for chunk in newest.manifest["replay"] if chunk.get("rank") == 1][-1]
    next(Path("run/replay").glob(f"*{chunk['sha256'][:16]}.bin")).unlink()
    assert train("run", 12).weights_sha256 == train("unbroken", 12).weights_sha256
    assert "Resuming run at iteration 4" in runs.log("run")


def test_a_request_to_one_rank_and_a_live_change_reach_all_at_the_same_iteration():
    def work(rank):
        rates = []

        def note(trainer):
            rates.append(trainer._reporter.scheduled_values()["lr/main"])
            if rates[-1] == 0 and rank:
                terminate(trainer)

        def edit(_):
            Path("run/live.gin").write_text("Adam.lr = 0")

        hooks = {"every": note, 2: on_rank(1, signalled(signal.SIGUSR1)), 3: on_rank(0, edit)}
        with pytest.raises(SystemExit):
            train_with_hook("run", on_classic_control("a2c"), hooks, num_iterations=10**6)
        return rates

    first, second = on_ranks(2, work)
    assert first == second and first[-2] > 0 == first[-1]
    assert Path("run/checkpoints/ckpt-2").exists()


def test_a_signal_to_a_rank_that_has_done_its_share_ends_the_others_long_evaluation():
    text = on_toy("a2c", "Wage")
    settings = {"evaluate": True, "num_eval_episodes": 1, "max_eval_episode_steps": 10**9}

    def later(_):
        signal.signal(signal.SIGALRM, lambda *_: terminate(None))
        signal.setitimer(signal.ITIMER_REAL, 0.5)

    def work(_):
        train_with_hook("run", text, {1: on_rank(1, later)}, num_iterations=1, **settings)

    assert [exit.code for exit in on_ranks(2, work, raises=True)] == [143, 143]
    assert runs.status("run")["checkpoint_iteration"] == 1


FAULTS = {
    "raises": (lambda _: 1 / 0, r"failed: ZeroDivisionError: division by zero"),
    "dies": (signalled(signal.SIGKILL), "has died"),
    "is late": (lambda _: time.sleep(3), "did not answer within 2 s"),
    "hangs": (lambda _: time.sleep(6) or os._exit(0), "did not answer within 2 s"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.quick_cases(2)
def test_every_other_rank_names_the_one_that_is_lost(fault):
    action, cause = FAULTS[fault]
    text, hooks = on_classic_control("a2c"), {2: on_rank(1, action)}
    timeout = 2 if "answer" in cause else 60

    def work(_):
        train_with_hook("run", text, hooks, num_iterations=9, rank_timeout=timeout)

    first, _, third = on_ranks(3, work, raises=True)
    for message in (str(first), str(third), runs.status("run")["error"]):
        assert message.startswith("rank 1 (on ") and cause in message
    assert isinstance(first, TrainingError) and runs.status("run")["state"] == "failed"


def test_a_failure_in_one_ranks_last_callback_fails_the_run():
    hooks = {"end": on_rank(1, lambda _: 1 / 0)}
    text = on_classic_control("a2c")
    first, _ = on_ranks(2, lambda _: train_with_hook("run", text, hooks, num_iterations=1), True)
    assert "failed: ZeroDivisionError" in str(first) and runs.status("run")["state"] == "failed"


@alf_like.configurable
class Fragile(Jittered):
    broken = ()

    def __getitem__(self, index):
        if index in Fragile.broken:
            raise OSError("the disk has gone")
        return super().__getitem__(index)


@pytest.mark.parametrize("where", ["training", "evaluation"])
def test_a_sample_that_one_rank_cannot_read_saves_the_run(where):
    def breaks(_):
        Fragile.broken = range(0, 50, 7) if where == "training" else range(50)

    text = NUMBERED.replace("@numbered", "@Fragile")
    settings = {"num_iterations": 4, "evaluate": where == "evaluation", "mini_batch_size": 4}
    hooks = {2: on_rank(1, breaks)}
    errors = on_ranks(2, lambda _: train_with_hook("run", text, hooks, **settings), raises=True)
    assert all("the disk has gone" in str(error) for error in errors)
    newest = next(CheckpointStore(Path("run")).readable()).manifest["progress"]
    assert newest["updates"] == runs.status("run")["updates"] and newest["iteration"] >= 2
