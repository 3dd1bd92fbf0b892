from pathlib import Path

import numpy as np
import pytest
import runs
import tifffile
import torch
from PIL import ExifTags, Image
from toy_supervised import NUMBERED

import alf_like
from alf_like.core import _rules
from alf_like.core.errors import ConfigError
from alf_like.data.sources import _pixels
from alf_like.data.sources.images import image_files, image_folder, read_images

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8))


def write(names, image=None, **options):
    for name in names.split():
        path = Path("root", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        (image or Image.new("L", (6, 4))).save(path, **options)
    return path


def test_a_folder_is_a_class_and_strays_are_ignored(caplog):
    write("b/2.PNG b/deep/1.Jpg a/1.png a/._1.png a/.ipynb_checkpoints/1.png __MACOSX/a/1.png")
    write("preview.png")
    for stray in (".DS_Store", "a/Thumbs.db", "a/notes.txt"):
        Path("root", stray).write_text("x")
    data = image_folder("root")
    assert data.train.keys() == ["a/1.png", "b/2.PNG", "b/deep/1.Jpg"]
    assert (data.format.class_names, data.train.labels.tolist()) == (("a", "b"), [0, 1, 1])
    assert "preview.png" in caplog.text


def test_split_folders_share_the_training_classes():
    write(
        "Train/a/1.png Train/b/1.png VAL/a/1.png test/b/1.png unlabelled/1.png unlabelled/x/1.png"
    )
    data = image_folder("root")
    assert (data.validation.labels.tolist(), data.test.labels.tolist()) == ([0], [1])
    images, targets = data.unlabeled.take(np.array([0, 1]))
    assert (images.shape, targets) == ((2, 1, 4, 6), None)


def test_a_class_may_be_called_train():
    write("car/1.png train/1.png")
    assert image_folder("root").format.class_names == ("car", "train")


def test_links_are_followed_but_loops_add_nothing():
    write("a/1.png b/1.png ../elsewhere/1.png ../outside.png")
    links = {"a/up": "..", "a/above": "../..", "a/b": "../b", "b/a": "../a", "a/self": "self"}
    for link, target in {**links, "c": "../elsewhere"}.items():
        Path("root", link).symlink_to(target)
    assert image_folder("root").train.keys() == ["a/1.png", "b/1.png", "c/1.png"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a/1.pdf", r"training images are \[\]"),
        ("1.png", "in no class's folder"),
        ("a/1.png", "two or more classes"),
        ("train/cat/1.png train/b/1.png test/Cat/1.png", "test class 'Cat'.*Did you mean 'cat'"),
        ("train/a/1.png train/b/1.png test/1.png", "test: its images are in no class"),
        ("train/a/1.png train/b/1.png tests/a/1.png", "tests: beside train/"),
        ("train/a/1.png train/b/1.png val/a/1.png valid/a/1.png", "valid: beside train/"),
    ],
)
def test_bad_layouts_are_refused(names, message):
    write(names)
    with pytest.raises(ConfigError, match=message) as raised:
        image_folder("root")
    assert raised.value.parameter == "image_folder.root"


@pytest.mark.parametrize(
    ("images", "arguments", "shape"),
    [
        ([("L", (28, 28)), ("I;16", (28, 28)), ("LA", (28, 28))], {}, [1, 28, 28]),
        ([("L", (20, 10)), ("RGB", (30, 20)), ("L", (900, 900))], {}, [3, 20, 30]),
        ([("L", (400, 200))] * 2, {}, [1, 32, 64]),
        ([("RGB", (9, 9))] * 2, {"size": (3, 5), "channels": 1}, [1, 3, 5]),
        ([("L", (9, 9))] * 2, {"size": 70, "channels": 3}, [3, 70, 70]),
    ],
)
def test_the_shape_is_inferred_unless_it_is_set(images, arguments, shape):
    for number, (mode, size) in enumerate(images):
        write(f"{number}/1.png", Image.new(mode, size))
    data = image_folder("root", **arguments)
    assert data.format.inputs == ["uint8", shape]
    assert list(data.train.take(np.array([1]))[0].shape) == [1, *shape]


@pytest.mark.parametrize(("image", "channels"), [(NOISE, 3), (NOISE.convert("L"), 1)])
def test_a_palette_is_grey_if_its_colours_are(image, channels):
    write("a/1.png b/1.png", image.convert("P"))
    assert image_folder("root").format.inputs[1][0] == channels


@pytest.mark.parametrize(
    ("mode", "colour", "name", "options", "expected"),
    [
        ("1", 1, "x.png", {}, [255] * 3),
        ("I;16", 257 * 100, "x.png", {}, [100] * 3),
        ("I;16", 257 * 100, "x.pgm", {}, [100] * 3),
        ("I;16", 5, "x.png", {"transparency": 5}, [128] * 3),
        ("F", 0.2, "x.tif", {}, [51] * 3),
        ("P", (1, 2, 3), "x.gif", {}, [1, 2, 3]),
        ("P", (1, 2, 3), "x.png", {"transparency": 0}, [128] * 3),
        ("CMYK", (0, 255, 255, 0), "x.jpg", {}, [255, 0, 0]),
        ("LA", (0, 0), "x.png", {}, [128] * 3),
        ("RGBA", (228, 28, 128, 51), "x.png", {}, [148, 108, 128]),
    ],
)
def test_every_mode_keeps_its_colour(mode, colour, name, options, expected):
    path = write(name, Image.new(mode, (4, 4), colour), **options)
    assert read_images([path], (3, 2, 2))[0, :, 0, 0].tolist() == expected


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_photographs_are_turned_upright(suffix):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[ExifTags.Base.Orientation] = 6
    write(f"a/1.{suffix} b/1.{suffix}", image, exif=exif)
    upright = image_folder("root").train.take(np.array([0]))[0][0, 0]
    assert upright.shape == (32, 16)
    assert upright[:14].min() > 240 and upright[18:].max() < 15


def test_prediction_reads_what_training_read():
    write("a/1.png b/1.jpg", NOISE)
    trained, _ = image_folder("root", size=8).train.take(np.array([0, 1]))
    assert torch.equal(read_images(image_files("root"), (3, 8, 8)), trained)
    assert np.array_equal(read_images(["root/a/1.png"], (3, 40, 40))[0].permute(1, 2, 0), NOISE)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"<html>", "no image"), (b"P5 10000 10000 255 ", "80,000,000 pixels")]
)
def test_a_bad_header_is_reported_at_the_start(content, cause):
    write("a/1.png b/bad.pgm").write_bytes(content)
    with pytest.raises(ConfigError, match=f"bad.pgm: .*{cause}"):
        image_folder("root")


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg"])
def test_a_truncated_image_is_reported_when_it_is_read(name):
    path = write(f"a/1.png b/{name}", NOISE)
    path.write_bytes(path.read_bytes()[:-300])
    train = image_folder("root").train
    with pytest.raises(ConfigError, match=f"{name}: .*truncated"):
        train.take(np.array([1]))


@pytest.mark.parametrize("root", ["absent", "", 7])
def test_a_root_that_is_no_folder_is_refused(root):
    with pytest.raises(ConfigError, match=r"image_folder\.root must"):
        image_folder(root)


@pytest.mark.parametrize(("dtype", "scale"), [("int32", 1), ("uint32", 1), ("int32", 257)])
def test_a_tiff_of_32_bits_is_read_as_the_same_png(dtype, scale):
    grey = np.asarray(NOISE.convert("L"))
    tifffile.imwrite("x.tif", grey.astype(dtype) * scale)
    assert np.array_equal(read_images(["x.tif"], (1, 40, 40))[0, 0], grey)


@pytest.mark.parametrize("name", ["x.png", "x.pgm", "x.tif"])
def test_a_dark_image_of_16_bits_stays_dark_with_one_warning(name, caplog):
    _pixels._warn_of_darkness.cache_clear()
    path = write(name, Image.new("I;16", (4, 4), 200))
    assert read_images([path, path], (1, 4, 4)).unique().tolist() == [1]
    assert caplog.text.count("read as nearly black") == 1


@pytest.mark.parametrize(("rules", "seen"), [(1, 1), (2, 200)])
def test_a_model_reads_32_bits_as_its_run_did(rules, seen):
    path = write("a/1.tif a/2.tif a/3.tif b/1.tif b/2.tif", Image.new("I", (4, 4), 200))
    text = f"{NUMBERED}TrainerConfig.data_ctor = @image_folder\nimage_folder.root = 'root'"
    with _rules.following(rules):
        runs.train("run", text, num_iterations=1)
    model = alf_like.load_model("run")
    expected = model.algorithm.predict(torch.full((2, 1, 4, 4), seen)).output.softmax(-1)
    np.testing.assert_allclose(model.probabilities([path, Image.open(path)]), expected.detach())
