import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import runs
import tifffile
from PIL import Image
from toy_images import GRAPH_SAC, box, boxes, write_folder

import alf_like
from alf_like import ConfigError
from alf_like.core import _rules
from alf_like.environments.segmentation import SegmentationEnv
from alf_like.workflow import segmenter


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("segmentation") / "run"
    runs.train(root, GRAPH_SAC, num_iterations=80)
    return str(root)


def test_prediction_is_what_the_policy_does_in_the_environment(root):
    model, policy = alf_like.load_model(root), alf_like.load_policy(root)
    with policy._bindings():
        env = SegmentationEnv(boxes)
    observation, is_over = env.reset(seed=0)[0], False
    while not is_over:
        observation, _, is_over, *_ = env.step(policy.act(observation))
    height, width = env.state_dict()["labels"].shape
    _, weights = model.edge_weights(observation["image"][0, :height, :width])
    assert weights.std() > 0.01
    assert weights == pytest.approx(observation["weights"][observation["edge_mask"]], abs=1e-4)


def test_every_form_of_an_image_gives_the_same_labels(root):
    model, image = alf_like.load_model(root), box(0, 37, 21)[0]
    Image.fromarray(image.astype(np.uint16) * 16).save("deep.tif")
    colour = Image.fromarray(image).convert("RGBA")
    first, *others = model.predict([image, "deep.tif", colour, np.asarray(colour)])
    others += model.predict(np.asarray(colour)) + model.predict(image[None])
    assert first.shape == image.shape and first.any()
    assert all(np.array_equal(first, other) for other in others)
    assert [x.shape for x in model.predict([np.zeros((1, 1)), np.zeros((2, 50))])] == [
        (1, 1),
        (2, 50),
    ]


def test_bad_input_is_refused(root, monkeypatch):
    model = alf_like.load_model(root)
    monkeypatch.setattr(segmenter, "_MAX_EDGES", 10)
    for given, message in [
        ("a.png", r"a\.png: the image cannot be read"),
        ([np.zeros((3, 9, 9))], r"\[H, W, C\]"),
        ([np.full((9, 9), np.nan)], "NaN"),
        (Image.fromarray(np.full((9, 9), np.nan, np.float32)), "NaN"),
        ([box(0)[0]], "the limit is 10"),
    ]:
        with pytest.raises(ConfigError, match=message):
            model.predict(given)


def test_predict_writes_label_images_and_replaces_only_its_own(root):
    predict = functools.partial(runs.call, "predict", f"--root_dir={root}")
    write_folder("in")
    for _ in range(2):
        predict("--input=in/images", "--output=in/images/out")
    written = sorted(Path("in/images/out").rglob("*"))
    expected = alf_like.load_model(root).predict(f"in/images/{n}.png" for n in range(4))
    np.testing.assert_equal([np.asarray(Image.open(path)) for path in written], expected)
    for _ in range(2):
        predict("--input=in/images/3.png", "--output=one.tif")
    assert np.array_equal(Image.open("one.tif"), expected[3])
    before = Path("in/labels/0.png").read_bytes()
    assert "is no prediction" in predict("--input=in/images", "--output=in/labels", code=2)
    assert Path("in/labels/0.png").read_bytes() == before
    predict("--input=in/images/3.png")
    assert np.array_equal(Image.open(f"{root}/predictions/3.png"), expected[3])


@pytest.mark.parametrize(("rules", "kept"), [(1, 3), (2, 5)])
def test_five_channels_reach_training_and_prediction_under_the_runs_rules(rules, kept):
    write_folder("in")
    for path in list(Path("in/images").iterdir()):
        image = np.dstack([np.asarray(Image.open(path)) // n for n in range(1, 6)])
        tifffile.imwrite("a.tif", image, photometric="minisblack", planarconfig="contig")
        shutil.copy("a.tif", path.with_suffix(".tif"))
        path.unlink()
    text = f"{GRAPH_SAC}SegmentationEnv.data_ctor = @segmentation_folder\n"
    with _rules.following(rules):
        runs.train("run", f"{text}segmentation_folder.root = 'in'", num_iterations=2)
    model = alf_like.load_model("run")
    weights = [model.edge_weights(given)[1] for given in ("a.tif", image[..., :kept])]
    assert model._channels == kept and np.array_equal(*weights)
    assert model.predict(image[..., :kept])[0].shape == image.shape[:2]
    if kept == 5:
        with pytest.raises(ConfigError, match="has 3 channels, and those of training had 5"):
            model.predict(image[..., :3])
