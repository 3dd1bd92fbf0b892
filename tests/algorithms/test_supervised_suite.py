"""What every supervised algorithm has to pass, and fine-tuning from end to end."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from suite import SUPERVISED, assert_equal_trees, assert_paths_agree, train_with_hook
from tiny_encoder import WORDS, build_tiny_encoder
from toy_supervised import assert_resumes_in_mid_epoch

import alf_like
from alf_like import ConfigError
from alf_like.data.sources.arrays import arrays
from alf_like.data.sources.table import text_table

every_algorithm = pytest.mark.parametrize("name", SUPERVISED)


@alf_like.configurable
def dark_or_light():
    """Dark images are of class 0. Light ones are of class 1 in 3 cases out of 4."""
    index = np.arange(160)
    images = np.broadcast_to((index % 2)[:, None, None, None], (160, 1, 4, 4))
    return arrays(images.astype(np.float32), (index % 2) * (index % 8 != 1))


def on_toy(name):
    return f"""{SUPERVISED[name]}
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


@every_algorithm
def test_compiled_graph_matches_eager_code(name):
    assert_paths_agree(on_toy(name), iterations=2, tolerance=1e-3)


@every_algorithm
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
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
