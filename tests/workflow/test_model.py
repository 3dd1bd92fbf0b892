import random
import shutil
from pathlib import Path

import gin
import numpy as np
import pytest
import torch
from PIL import Image
from runs import status
from toy_models import Spy, image_run, supervised, text_run
from toy_supervised import numbered

import alf_like
from alf_like import ConfigError
from alf_like.data.sources.images import image_folder
from alf_like.data.splits import split_data

ROWS = np.stack([np.arange(10), np.arange(10) % 2], 1).astype(np.float32)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"num_iterations": 3, "evaluate": True, "eval_interval": 1}
    return supervised(
        tmp_path_factory.mktemp("run"), "@numbered", "draw.offset = 7\nSpy.vote = 1", **settings
    )


def test_model_repeats_the_evaluation_of_its_checkpoint(run):
    model, results = alf_like.load_model(run, "latest"), status(run)["eval"]
    test = split_data(numbered()).test
    inputs, targets = test.take(np.arange(len(test)))
    loss = -np.log(model.probabilities(inputs)[np.arange(len(test)), targets]).mean()
    assert loss == pytest.approx(results["eval/test_loss"], rel=1e-5)
    assert model.uncertainty(inputs) == pytest.approx(results["eval/test_uncertainty"])
    assert model.predict(inputs) == ["1"] * len(test)


def test_default_is_the_best_checkpoint():
    settings = {"num_iterations": 2, "evaluate": True, "eval_interval": 1}
    diverged = supervised("run", "@falling", "SGD.lr = 2", "@TwoLayers", **settings)
    assert alf_like.load_model(diverged).iteration == 1
    assert alf_like.load_model(diverged, "latest").iteration == 2


def test_batches_meet_one_ensemble_and_leave_streams_and_bindings_alone(run):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected, bindings = draws(), gin.config_str()
    seed()
    Spy.given.clear()
    model = alf_like.load_model(run)
    first = model.uncertainty(ROWS)
    assert [len(batch) for batch in Spy.given] == [4, 4, 2]
    assert (draws(), gin.config_str()) == (expected, bindings)
    assert first[0] > 7
    assert {*first, *model.uncertainty(ROWS)} == {first[0]}


def test_no_inputs_give_no_answers(run):
    model = alf_like.load_model(run)
    assert model.predict([]) == model.predict(ROWS[:0]) == []
    assert model.probabilities([]).shape == (0, 2)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (ROWS[0], r"shape is \[2\].*\[N, 2\]"),
        ([[1, 2], [3]], r"\[N, 2\]"),
        ("cat.png", "no numbers"),
        ("lost.npy", "lost.npy.*No such file"),
        (ROWS.astype(np.uint8), "uint8.*trained on float32"),
        (np.where(ROWS == 6, np.nan, ROWS), "row 6 .*nan"),
    ],
)
def test_wrong_arrays_are_refused(run, inputs, cause):
    with pytest.raises(ConfigError, match=cause):
        alf_like.load_model(run).predict(inputs)


def test_images_are_prepared_as_in_training_whose_data_is_not_needed(tmp_path):
    root = image_run(tmp_path)
    expected = image_folder("photos", 6).train.take(np.array([0]))[0]
    path = shutil.copy("photos/=cat/0.jpg", "new.jpg")
    shutil.rmtree("photos")
    model = alf_like.load_model(root)
    with Image.open(path) as image:
        for inputs in ([path], path, Path(path), [image], expected):
            assert len(model.predict(inputs)) == 1
            assert torch.equal(Spy.given[-1], expected)
        assert image.size == (30, 40)
    assert model.class_names == ("=cat", "dog")
    with pytest.raises(ConfigError, match="no such file"):
        model.predict(["."])


def test_texts_lose_their_blanks_as_in_the_table(tmp_path):
    model = alf_like.load_model(text_run(tmp_path))
    assert model.predict(" one text\n") == ["-1"]
    assert Spy.given[-1] == ["one text"]
    with pytest.raises(ConfigError, match=r"input 1 .*float.*a text"):
        model.predict(["fine", float("nan")])


def test_nests_keep_their_types():
    model = alf_like.load_model(supervised("run", "@nested"))
    assert len(model.predict({"x": [[0.5]] * 5, "n": ([[3]] * 5,)})) == 5
    assert Spy.given[-1]["n"][0].dtype == torch.int64
    with pytest.raises(ConfigError, match="keys"):
        model.predict({"x": [[0.5]]})
    with pytest.raises(ConfigError, match=r"\[1, 2\] rows"):
        model.predict({"x": [[0.5]], "n": ([[3], [4]],)})


def test_regression_gives_values():
    model = alf_like.load_model(supervised("run", "@falling", "", "@TwoLayers", num_iterations=20))
    assert model.predict([[0.5]]) == pytest.approx(np.array([[-5.5, 0.5]]), abs=0.5)
    assert model.class_names is None
    assert model.uncertainty([[0.5]]) is None
    with pytest.raises(ConfigError, match="no classes"):
        model.probabilities([[0.5]])


def test_the_other_kind_of_run_names_what_to_use(run):
    with pytest.raises(ConfigError, match=r"predict command, or alf_like\.load_model"):
        alf_like.load_policy(run)
    with pytest.raises(ConfigError, match=r"play command, or alf_like\.load_policy"):
        alf_like.load_model(Path(__file__).parents[1] / "stored_runs/v1")
