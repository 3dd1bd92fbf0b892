"""Epochs, accumulation, evaluation and the best checkpoint, against plain PyTorch."""

import copy
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from PIL import Image
from suite import assert_equal_trees, assert_paths_agree, train_with_hook
from torch.nn import functional
from toy_supervised import NUMBERED, TwoLayers, interrupted_at, numbered

import alf_like
from alf_like import ConfigError, TrainingError
from alf_like._storage.checkpoints import CheckpointStore
from alf_like.data.splits import split_data
from alf_like.optimizers import AdamW

WHOLE = f"{NUMBERED}split_data.validation_share = 0\nsplit_data.test_share = 0\n"


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr(TwoLayers, "seen", [])
    return TwoLayers.seen


def weights(root):
    return runs.saved(root)["weights"]


@pytest.mark.parametrize(("count", "sizes"), [(20, [8, 8, 4]), (17, [8, 9]), (3, [3])])
def test_each_epoch_has_every_sample_once_in_an_order_of_its_own(count, sizes, seen):
    text = f"{WHOLE}TwoLayers.watches = True\nnumbered.count = {count}"
    run = runs.train("run", text, num_iterations=3)
    assert list(map(len, seen)) == sizes * 3 and run.updates == 3 * len(sizes)
    epochs = np.concatenate(seen).reshape(3, count)
    assert (np.sort(epochs) == np.arange(count)).all() and len(np.unique(epochs, axis=0)) > 1


@pytest.mark.parametrize("update", [8, 5])
def test_a_stop_at_or_before_the_end_of_an_epoch_skips_and_repeats_nothing(update, seen):
    text = f"{WHOLE}TwoLayers.watches = True"
    with interrupted_at(update), pytest.raises(SystemExit):
        runs.train("run", text, num_iterations=2)
    assert runs.status("run")["updates"] == len(seen) == update
    assert runs.train("run", text, num_iterations=2).updates == len(seen) == 16
    assert np.bincount(np.concatenate(seen)).tolist() == [2] * 64


@pytest.mark.parametrize(
    "settings", [{"num_iterations": 1}, {"stop_metric": "'train/Metrics/Loss'", "stop_below": 99}]
)
def test_a_run_that_resumes_in_mid_epoch_does_not_end_before_the_epoch_does(settings):
    with interrupted_at(11), pytest.raises(SystemExit):
        runs.train("run", WHOLE, num_iterations=5)
    assert runs.train("run", WHOLE, **settings).updates == 16


def test_training_takes_the_steps_of_a_plain_loop_that_spares_biases_their_decay(seen):
    text = f"""{WHOLE}TwoLayers.watches = True
        numbered.count = 20
        TwoLayers.optimizer = @AdamW()
        AdamW.weight_decay = 0.5
        AdamW.decay_biases_and_norms = False
        AdamW.lr = @LinearScheduler()
        LinearScheduler.progress_type = 'percent'
        LinearScheduler.schedule = [(0, 0.1), (1, 0)]"""
    found = []
    start = {"start": lambda t: found.append(copy.deepcopy((t.algorithm.body, t.algorithm.head)))}
    train_with_hook("run", text, start, num_iterations=2)
    model = torch.nn.Sequential(*found[0])
    groups = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 6)
    for numbers in map(torch.tensor, seen):
        optimizer.zero_grad()
        inputs = torch.stack([numbers, numbers % 2], 1).float()
        functional.cross_entropy(model(inputs), numbers % 2).backward()
        optimizer.step(), schedule.step()
    assert_equal_trees(list(weights("run").values()), list(model.parameters()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("count", [43, 25])
@pytest.mark.quick_cases(2)
def test_accumulation_equals_the_large_batch_and_schedules_count_its_steps(count, compiles):
    text = f"""{WHOLE}numbered.count = {count}
        SGD.gradient_clipping = 0.5
        SGD.lr = @StepScheduler()
        StepScheduler.progress_type = 'updates'
        StepScheduler.schedule = [(3, 0.1), (4, 0.01)]"""
    settings = {"num_iterations": 2, "compile": compiles}
    large = runs.train("large", text, mini_batch_size=12, **settings)
    small = runs.train("small", text, mini_batch_size=4, gradient_accumulation_steps=3, **settings)
    assert large.updates == small.updates
    assert_equal_trees(weights("small"), weights("large"), rtol=0, atol=1e-5)
    for tag in ("loss", "values/accuracy", "Metrics/Loss", "Metrics/Accuracy", "grad_norm/main"):
        ours, theirs = (runs.events(f"{root}/train")[tag][-1][1] for root in ("small", "large"))
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_compiled_epochs_match_eager_ones():
    text = f"{NUMBERED}TwoLayers.is_noisy = True\nSGD.decay_biases_and_norms = False\n"
    assert_paths_agree(f"{text}SGD.weight_decay = 0.1", iterations=3, tolerance=1e-4)


def test_evaluation_counts_every_sample_once_and_changes_no_training():
    text = f"{NUMBERED}TwoLayers.is_noisy = True\nnumbered.count = 107"
    run = runs.train("run", text, num_iterations=2, evaluate=True)
    assert run.weights_sha256 == runs.train("quiet", text, num_iterations=2).weights_sha256
    test = split_data(numbered(107)).test
    inputs, targets = test.take(np.arange(len(test)))
    assert len(test) % 8
    with torch.no_grad():
        logits = alf_like.load_model("run", "latest").algorithm.predict(inputs).output
    assert run.eval["eval/test_loss"] == pytest.approx(functional.cross_entropy(logits, targets))
    assert run.eval["eval/test_acc"] == pytest.approx(
        100 * (logits.argmax(1) == targets).float().mean()
    )
    events = runs.events("run/eval")
    rows = events["eval/test_confusion_counts"][-1][1].item().decode().splitlines()[1:]
    counts = torch.bincount(2 * targets + logits.argmax(1), minlength=4).view(2, 2)
    assert [list(map(int, row.split()[1:])) for row in rows] == counts.tolist()
    assert events["eval/test_confusion"][-1][1][2].startswith(b"\x89PNG")


def test_the_best_is_chosen_on_validation_and_a_save_in_mid_epoch_cannot_take_its_place(
    monkeypatch,
):
    def evaluate(self):
        epoch = self._supervision._session.progress.iteration
        return {"eval/validation_acc": -abs(epoch - 2), "eval/test_acc": epoch}

    monkeypatch.setattr(TwoLayers, "evaluate", evaluate)
    with interrupted_at(2 * 8 + 3, signal.SIGUSR1):
        runs.train("run", WHOLE, num_iterations=6, evaluate=True, keep_checkpoints=10)
    runs.train("short", WHOLE, num_iterations=2)
    assert sorted(os.listdir("run/checkpoints")) == ["ckpt-2", "ckpt-2.1", "ckpt-6"]
    for which in ("best", 2):
        assert_equal_trees(
            CheckpointStore(Path("run")).read_policy(which)[1]["weights"], weights("short")
        )


def test_only_the_newest_and_the_best_checkpoints_stay():
    runs.train("run", NUMBERED, num_iterations=10, evaluate=True, num_checkpoints=10)
    best = runs.status("run")["best"]["iteration"]
    assert set(os.listdir("run/checkpoints")) == {f"ckpt-{n}" for n in (best, 9, 10)}


def test_without_a_validation_split_nothing_is_best_and_a_threshold_still_stops():
    text = f"{NUMBERED}split_data.validation_share = 0"
    settings = {"stop_metric": "'eval/test_loss'", "stop_below": 100, "eval_interval": 2}
    assert runs.train("run", text, evaluate=True, **settings).iteration == 2
    assert runs.status("run")["best"] is None


def test_per_update_summaries_show_the_schedule_and_survive_a_stop_in_mid_epoch():
    text = f"""{WHOLE}SGD.lr = @LinearScheduler()
        LinearScheduler.progress_type = 'percent'
        LinearScheduler.schedule = [(0, 0), (1, 0.08)]"""
    settings = {"num_iterations": 1, "update_counter_every_mini_batch": True}
    with interrupted_at(3), pytest.raises(SystemExit):
        runs.train("run", text, **settings)
    runs.train("run", text, **settings)
    events = runs.events("run/train")
    assert [step for step, _ in events["loss"]] == list(range(1, 9))
    assert [float(v) for _, v in events["lr/main"]] == pytest.approx(np.arange(8) / 100)
    assert "64 samples, loss " in runs.log("run") and ", accuracy " in runs.log("run")


@pytest.fixture
def folder():
    for index in range(20):
        Path("images", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(256, size=(9, 9), dtype=np.uint8)
        Image.fromarray(pixels).save(f"images/{'ab'[index % 2]}/{index}.png")
    return f"""{WHOLE}TrainerConfig.data_ctor = @image_folder
        image_folder.root = 'images'
        TrainerConfig.mini_batch_size = 2
    """


def test_an_image_that_cannot_be_read_saves_the_run_and_mending_it_goes_on_exactly(folder, seen):
    unbroken = runs.train("unbroken", folder, num_iterations=2)
    path = Path("images/a/4.png")
    content = path.read_bytes()
    with pytest.raises(ConfigError, match=r"4\.png"):
        train_with_hook(
            "run", folder, {1: lambda _: path.write_bytes(content[:60])}, num_iterations=2
        )
    assert runs.status("run")["checkpoint_iteration"] == 1
    path.write_bytes(content)
    assert runs.train("run", folder, num_iterations=2).weights_sha256 == unbroken.weights_sha256


def test_a_resume_follows_moved_data_notes_changed_data_and_refuses_other_data(folder):
    runs.train("run", folder, num_iterations=1)
    os.rename("images", "moved")
    folder += "image_folder.root = 'moved'\n"
    runs.train("run", folder, num_iterations=2)
    assert runs.status("run")["exact_resume"]
    with pytest.raises(ConfigError, match=r"trained on other data(.|\n)*split_data.test_share"):
        runs.train("run", f"{folder}split_data.test_share = 0.5", num_iterations=3)
    os.remove("moved/a/4.png")
    runs.train("run", folder, num_iterations=3)
    assert "samples have been added, removed or relabelled" in runs.log("run")
    os.rename("moved/a", "moved/c")
    with pytest.raises(ConfigError, match=r"class_names were \('a', 'b'\)"):
        runs.train("run", folder, num_iterations=4)


def test_a_loss_that_is_not_finite_is_named_and_its_batch_is_kept():
    with pytest.raises(TrainingError, match="the loss 'main' is"):
        runs.train("run", f"{WHOLE}SGD.lr = 1e38", num_iterations=2)
    assert torch.load("run/nonfinite_batch.pt")["0/inputs"].shape == (8, 2)


def test_it_works_without_gin():
    def algorithm(input_spec, target_spec):
        return TwoLayers(input_spec, target_spec, AdamW(0.05))

    config = alf_like.TrainerConfig(
        algorithm_ctor=algorithm, data_ctor=lambda: numbered(8), num_iterations=3, root_dir="run"
    )
    assert alf_like.SLTrainer(config).train().eval.keys() >= {"eval/test_acc", "time/test"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TrainerConfig.data_ctor = None", "needs data"),
        ("TrainerConfig.num_env_steps = 10", "Count epochs"),
        ("TrainerConfig.ml_type = 'rl'\ncreate_environment.env_name = 'CartPole-v1'", "'sl'"),
        (
            "SGD.lr = @StepScheduler()\nStepScheduler.progress_type = 'env_steps'\n"
            "StepScheduler.schedule = [(1, 0)]",
            "there is no environment",
        ),
        ("TrainerConfig.stop_above = 1", "known tags are: eval/validation_loss"),
    ],
)
def test_what_is_not_for_supervised_learning_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", NUMBERED + text, num_iterations=1, evaluate=True)
    assert not Path("run").exists()


def test_a_binding_of_an_rl_network_is_a_mistake():
    with pytest.raises(ConfigError, match="NormalProjectionNetwork is never built"):
        runs.train("run", f"{NUMBERED}NormalProjectionNetwork.state_dependent_std = True")
