import os
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from toy_images import box, write_folder

from alf_like import ConfigError
from alf_like._segmentation import raw_images
from alf_like.core import _rules
from alf_like.data.sources.segmentation_folder import segmentation_folder
from alf_like.data.splits import split_data

IMAGE, LABELS = box(0, 20, 24)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if callable(pixels):
        pixels(path)
    else:
        (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)


def tile(root, image_name="images/a.png", image=IMAGE, label_name="labels/a.png", labels=LABELS):
    files = {image_name: image, label_name: labels, "images/z.png": IMAGE, "labels/z.png": LABELS}
    for name, pixels in files.items():
        save(Path(root, name), pixels)
    np.random.seed(0)
    return segmentation_folder(root).train.take(np.array([0]))


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def deep_png(pixels):
    return lambda path: path.write_bytes(imagecodecs.png_encode(pixels.astype(np.uint16)))


@pytest.mark.parametrize(
    "variant",
    [
        {"image": IMAGE.astype(np.uint16) * 16, "labels": LABELS.astype(np.uint16) * 40_000},
        {"image_name": "Images/A.TIF", "image": IMAGE.astype(np.uint16) * 257},
        {"image_name": "images/a.tiff", "image": IMAGE.astype(np.float32) - 500},
        {"label_name": "LABELS/a.tif", "labels": LABELS.astype(np.int32) * 100_000},
        {"labels": LABELS.astype(bool)},
        {"label_name": "labels/a.tif", "labels": tiff(LABELS.astype(np.int64), compression="lzw")},
        {"label_name": "labels/a.tif", "labels": tiff(np.dstack([LABELS] * 3).astype(np.uint16))},
        {"labels": deep_png(np.dstack([LABELS] * 3))},
        {"image_name": "images/a.tif", "image": tiff(IMAGE / 1, extratags=[(274, 3, 1, 6)])},
        {"labels": LABELS[..., None] * np.uint8([0, 200, 9])},
        {"labels": Image.fromarray(LABELS).convert("P")},
        {"image": Image.fromarray(IMAGE).convert("LA")},
    ],
)
def test_files_as_users_save_them_give_the_same_tile(variant):
    torch.testing.assert_close(tile("other", **variant), tile("clean"))


def test_colour_keeps_all_of_16_bits():
    colour = np.dstack([IMAGE, IMAGE // 2, 255 - IMAGE])
    planes = tiff(colour.transpose(2, 0, 1).astype(np.uint16), photometric="rgb", planarconfig=2)
    expected = tile("clean", image=colour)
    torch.testing.assert_close(tile("png", image=deep_png(colour)), expected)
    torch.testing.assert_close(tile("tiff", "images/a.tif", planes), expected)


def test_a_lone_image_is_cut_into_strips_so_that_one_is_held_out():
    save(Path("in/images/a.png"), np.uint8(np.indices((9, 40))[1] % 2))
    save(Path("in/labels/a.png"), np.zeros((9, 40), np.uint8))
    data = split_data(segmentation_folder("in"), test_share=0)
    assert (len(set(data.train.keys())), len(set(data.validation.keys()))) == (3, 1)
    assert (data.validation.take(np.array([0]))[0]["superpixels"] >= 0).sum() == 90


def test_a_small_image_is_padded_and_keeps_its_labels_under_its_pixels():
    inputs, targets = tile("in")
    is_real = inputs["superpixels"][0] >= 0
    assert is_real.sum() == IMAGE.size and (targets[0, :, ~is_real] == -1).all()
    assert torch.equal(targets[0, 0] == 1, inputs["image"][0, 0] > 0.5)


def test_each_patch_of_a_binary_mask_is_an_object_and_colour_is_kept():
    mask = np.zeros((20, 24), np.uint8)
    mask[2:5, 2:5] = mask[10:, 10:] = 255
    inputs, targets = tile("in", image=IMAGE[..., None] * np.uint8([1, 0, 1]), labels=mask)
    assert targets[0, 0].unique().tolist() == [-1, 0, 1, 2]
    assert inputs["image"].shape[1] == 3


def stack():
    pages = [Image.fromarray(IMAGE)] * 2
    os.remove("in/images/1.png")
    pages[0].save("in/images/1.tif", save_all=True, append_images=pages[1:])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: os.remove("in/labels/2.png"), r"images/2\.png has no label image"),
        (
            lambda: Image.new("L", (9, 5)).save("in/labels/1.png"),
            r"labels/1\.png is 9 x 5 pixels, but images/1\.png is 20 x 16",
        ),
        (lambda: os.rename("in/labels", "in/masks"), "no images in labels/"),
        (lambda: os.rename("in/labels/0.png", "in/labels/0.jpg"), r"0\.jpg: labels must be PNG"),
        (lambda: Path("in/images/3.png").write_text("no"), r"3\.png: this is no image"),
        (lambda: Image.new("L", (9, 5)).save("in/images/1.tif"), r"1\.tif and images/1\.png"),
        (lambda: Image.new("1", (5000, 4001)).save("in/images/0.png"), "up to 20,000,000"),
        (lambda: os.rename("in/images/1.png", "in/images/1.tif"), r"1\.tif: the image cannot be"),
        (stack, r"1\.tif: this is a stack"),
    ],
)
def test_a_bad_file_is_named(spoil, message):
    write_folder("in")
    spoil()
    with pytest.raises(ConfigError, match=message):
        segmentation_folder("in")


def channels(count):
    return np.dstack([IMAGE // (index + 1) for index in range(count)])


def shown(write, as_labels=False):
    write(Path("a.tif"))
    values = raw_images.read("a.tif", as_labels)
    assert raw_images.header("a.tif", as_labels) == (values.shape[2], *IMAGE.shape)
    return values


GREY = {"photometric": "minisblack"}
RAMP = np.arange(256, dtype=np.uint16)
COLOURS = np.stack([255 - RAMP, RAMP // 2, RAMP])


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_a_tiff_keeps_every_channel_however_it_is_laid_out(count):
    values = channels(count)
    planes = values.transpose(2, 0, 1)
    for write in (
        tiff(values, planarconfig="contig", **GREY),
        tiff(planes, planarconfig="separate", **GREY),
        tiff(planes, imagej=True, metadata={"axes": "CYX"}),
        tiff(planes, ome=True, metadata={"axes": "CYX"}, **GREY),
    ):
        np.testing.assert_array_equal(shown(write), values)


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (tiff(IMAGE, colormap=COLOURS * 257), COLOURS.T[IMAGE]),
        (tiff(IMAGE, colormap=COLOURS[[0, 0, 0]] * 256), 255 - IMAGE),
        (tiff(255 - IMAGE, photometric="miniswhite"), IMAGE),
        (tiff(4095 - np.uint16(IMAGE), photometric="miniswhite", bitspersample=12), IMAGE),
        (tiff(LABELS == 0, photometric="miniswhite"), LABELS),
        (tiff(channels(2), planarconfig="contig", extrasamples=["unassalpha"], **GREY), IMAGE),
        (Image.fromarray(channels(4)).save, channels(3)),
        (Image.fromarray(channels(3)).convert("CMYK").save, channels(3)),
    ],
)
def test_a_tiff_has_the_colours_that_a_viewer_shows(write, expected):
    np.testing.assert_array_equal(shown(write), np.atleast_3d(expected))


@pytest.mark.parametrize("options", [{"colormap": COLOURS * 257}, {"photometric": "miniswhite"}])
def test_labels_are_the_stored_numbers_and_so_are_the_images_of_an_older_run(options):
    assert np.array_equal(shown(tiff(LABELS, **options), as_labels=True)[..., 0], LABELS)
    with _rules.following(1):
        assert np.array_equal(shown(tiff(IMAGE, **options))[..., 0], IMAGE)


def test_images_with_other_channels_cannot_be_mixed():
    with pytest.raises(ConfigError, match=r"a\.tif has 2 channels, but images/z\.png has 1"):
        tile("in", "images/a.tif", tiff(channels(2), planarconfig="contig", **GREY))
