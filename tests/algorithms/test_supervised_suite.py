"""What every supervised algorithm has to pass, and fine-tuning from end to end."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from suite import SUPERVISED, assert_equal_trees, assert_paths_agree, train_with_hook
from tiny_encoder import WORDS, build_tiny_encoder
from toy_supervised import assert_resumes_in_mid_epoch, interrupted_at

import alf_like
from alf_like import ConfigError
from alf_like.data.sources.arrays import arrays
from alf_like.data.sources.table import text_table
from alf_like.networks import TransformerClassifier

SET_UPS = SUPERVISED | {
    "regressor": """TrainerConfig.algorithm_ctor = @Regressor
        Regressor.model_ctor = @MLP
        MLP.fc_layer_params = (8,)
        dark_or_light.as_floats = True"""
}
every_algorithm = pytest.mark.parametrize("name", SET_UPS)


@alf_like.configurable
def dark_or_light(as_floats=False):
    """Dark images are of class 0. Light ones are of class 1 in 3 cases out of 4."""
    index = np.arange(160)
    images = np.broadcast_to((index % 2)[:, None, None, None], (160, 1, 4, 4))
    classes = (index % 2) * (index % 8 != 1)
    return arrays(images.astype(np.float32), 1000.0 + 100 * classes if as_floats else classes)


def on_toy(name):
    return f"""{SET_UPS[name]}
        TrainerConfig.data_ctor = @dark_or_light
        TrainerConfig.mini_batch_size = 40
        split_data.validation_share = 0
        split_data.test_share = 0
        Adam.eps = 1e-4
        Adam.lr = @LinearScheduler()
        LinearScheduler.progress_type = 'percent'
        LinearScheduler.schedule = [(0, 0.02), (1, 0)]
    """


@pytest.mark.parametrize("name", ["classifier", "hypernetwork"])
def test_the_chances_of_the_classes_are_learned(name):
    runs.train("run", on_toy(name), num_iterations=60)
    images = np.float32([np.zeros((1, 4, 4)), np.ones((1, 4, 4))])
    chances = alf_like.load_model("run").probabilities(images)[:, 1]
    assert chances.tolist() == pytest.approx([0, 0.75], abs=0.07)


def test_the_means_of_the_targets_are_learned():
    runs.train("run", on_toy("regressor"), num_iterations=40)
    images = np.float32([np.zeros((1, 4, 4)), np.ones((1, 4, 4))])
    assert alf_like.load_model("run").predict(images).tolist() == pytest.approx([1000, 1075], abs=3)


@every_algorithm
def test_compiled_graph_matches_eager_code(name):
    assert_paths_agree(on_toy(name), iterations=2, tolerance=1e-3)


@every_algorithm
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.quick_cases(4)
def test_algorithm_resumes_exactly(name, compiles):
    assert_resumes_in_mid_epoch(on_toy(name), [2, 3, 4], num_iterations=2, compile=compiles)


def test_signals_to_a_real_run_with_workers_are_answered_in_mid_epoch():
    text = """import toy_supervised
        TrainerConfig.algorithm_ctor = @TwoLayers
        TrainerConfig.data_ctor = @Signalling
        Signalling.count = 300
        TrainerConfig.mini_batch_size = 2
        TrainerConfig.num_iterations = 1"""
    with runs.started(runs.train_flags("run", text, num_loader_workers=2)) as process:
        assert process.wait(120) == 143
    assert len(os.listdir("run/checkpoints")) >= 2
    assert 0 < runs.status("run")["epoch_share"] < 1
    resumed = runs.train("run", text, num_loader_workers=0)
    assert resumed.weights_sha256 == runs.train("unbroken", text).weights_sha256


@pytest.fixture
def reviews(tmp_path):
    """The label says which of two words a text has."""
    random = np.random.default_rng(0)
    with Path("reviews.jsonl").open("w") as file:
        for index in range(120):
            words = [WORDS[index % 2], *random.choice(WORDS[2:], random.integers(1, 6))]
            print(json.dumps({"text": " ".join(words), "label": "ab"[index % 2]}), file=file)
    return f"""include 'text_classifier'
        text_table.path = 'reviews.jsonl'
        TransformerClassifier.encoder = '{build_tiny_encoder(tmp_path / "encoder")}'
    """


def test_text_example_trains_the_head_and_then_the_encoder(reviews):
    runs.check([], runs.bindings(reviews), "run")
    seen = {}

    def keep(trainer):
        weights = trainer.algorithm.model.encoder.state_dict().values()
        seen[trainer.progress.iteration] = [weight.clone() for weight in weights]

    text = (
        f"{reviews}whole/LinearScheduler.schedule = [(0, 1e-2), (1, 0)]\nwhole/Phase.num_epochs = 8"
    )
    run = train_with_hook(
        "run", text, {"start": keep, "every": keep}, evaluate=True, compile="'auto'"
    )
    assert_equal_trees(seen[1], seen[0])
    assert not any(map(torch.equal, seen[2], seen[1]))
    assert run.eval["eval/test_acc"] == 100 and "WARNING" not in runs.log("run")
    assert alf_like.load_model("run").predict([f"{word} {WORDS[3]}" for word in WORDS[:2]]) == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("choice", [None, True, False])
def test_a_word_processors_punctuation_is_made_plain_or_kept_or_named(choice, reviews, caplog):
    plain, typeset = "it's good - very", "it\u2019s\u00a0good \u2013 very"
    with Path("reviews.jsonl").open("a") as file:
        print(json.dumps({"text": typeset, "label": "a"}), file=file)
    texts = text_table("reviews.jsonl", plain_punctuation=choice).train.keys()
    assert texts[-1] == (plain if choice else typeset)
    assert ("the first on line 121" in caplog.text) == (choice is None)
    runs.train("run", f"{reviews}text_table.plain_punctuation = {choice}", num_iterations=1)
    model, asked = alf_like.load_model("run"), []
    prepare = model.algorithm.prepare_inputs
    model.algorithm.prepare_inputs = lambda batch: asked.extend(batch) or prepare(batch)
    model.predict([typeset])
    assert asked == texts[-1:]


def test_text_example_resumes_exactly_and_cannot_be_compiled(reviews):
    assert_resumes_in_mid_epoch(reviews, [2, 8])
    with pytest.raises(ConfigError, match="texts differ in length"):
        runs.train("run", reviews, compile=True)


def test_a_text_run_resumes_and_loads_without_its_pretrained_encoder(reviews, tmp_path):
    unbroken, texts = runs.train("unbroken", reviews), ["The film was NOT good!", "zzz"]
    expected = alf_like.load_model("unbroken").probabilities(texts)
    with interrupted_at(8), pytest.raises(SystemExit):
        runs.train("broken", reviews)
    shutil.rmtree(tmp_path / "encoder")
    assert runs.train("broken", reviews).weights_sha256 == unbroken.weights_sha256
    assert runs.status("broken")["exact_resume"]
    model = alf_like.load_model("broken")
    assert np.array_equal(model.probabilities(texts), expected)
    tokens = TransformerClassifier(None, 2, build_tiny_encoder("again")).tokenize(texts)
    assert_equal_trees(model.algorithm.prepare_inputs(texts), tokens)
    with pytest.raises(ConfigError, match="no such folder"):
        runs.train("new", reviews)


@alf_like.configurable
def with_a_teacher(num_classes):
    """The teacher is no submodule, so no checkpoint has its weights."""
    model = TransformerClassifier(None, num_classes)
    model.teachers = [TransformerClassifier(None, num_classes).requires_grad_(False)]
    return model


def test_an_encoder_whose_weights_are_not_saved_is_read_again(reviews):
    runs.train("run", f"{reviews}Classifier.model_ctor = @with_a_teacher", num_iterations=1)
    (teacher,) = alf_like.load_model("run").algorithm.model.teachers
    original = TransformerClassifier(None, 2, build_tiny_encoder("again"))
    assert_equal_trees(dict(teacher.encoder.state_dict()), dict(original.encoder.state_dict()))
