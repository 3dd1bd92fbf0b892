"""A resume notices that samples hold other values, though their number and labels are the same."""

import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import runs
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from toy_images import box, write_folder
from toy_supervised import NUMBERED, Jittered

from alf_like.data import _digests
from alf_like.data._digests import digests
from alf_like.data.sources.arrays import arrays
from alf_like.data.sources.datasets import as_data
from alf_like.data.sources.images import image_folder
from alf_like.data.sources.segmentation_folder import segmentation_folder
from alf_like.data.sources.tiles import image_tiles
from alf_like.trainers._stages.dataset import Dataset

LABELS = np.arange(40) % 2


def column(value):
    return np.where(np.arange(40) == 17, np.float32(value), 0)[:, None]


def images(value, source=image_folder):
    root = f"copy {len(os.listdir())}"
    write_folder(root)
    os.remove(f"{root}/labels/2.png")
    Image.fromarray(box(2, 16, 24)[1] * value).save(f"{root}/labels/2.bmp")
    return source(root)


class Shifted(Jittered):
    def __init__(self, value):
        super().__init__(40)
        self.shifts = torch.from_numpy(column(value))

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return {"x": inputs + self.shifts[index]}, target


SOURCES = {
    "array inputs": lambda value: arrays(column(value), LABELS),
    "array targets": lambda value: arrays(column(0), column(value)),
    "tensors": lambda value: TensorDataset(torch.tensor(column(value)), torch.tensor(LABELS)),
    "augmented dataset": Shifted,
    "texts": lambda value: [(str(x), label) for x, label in zip(column(value), LABELS)],
    "image folder": images,
    "segmentation folder": lambda value: images(value, segmentation_folder),
    "tiles": lambda value: image_tiles({"a": 256}, lambda _: (box(0)[0][None], box(value)[1]), 1),
}


@pytest.mark.parametrize("name", SOURCES)
def test_one_changed_sample_changes_the_digests_and_a_copy_does_not(name):
    first, copy, other = (digests(as_data(SOURCES[name](value)).train) for value in (1, 1, 2))
    assert first == copy != other and len(first) == len(other)


def test_reading_is_limited_in_bytes_and_in_time(monkeypatch):
    whole = digests(as_data(Shifted(1)).train)
    with mock.patch.object(_digests, "_MAX_BYTES", 50):
        assert digests(as_data(Shifted(1)).train) == whole[:3]
    monkeypatch.setattr(_digests, "time", mock.Mock(monotonic=itertools.count(0, 0.8).__next__))
    assert digests(as_data(Shifted(1)).train) == whole[:2]


def test_a_large_array_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(_digests, "_MAX_BYTES", 40)
    monkeypatch.setattr(_digests, "_BLOCK_BYTES", 4)
    rows = np.eye(40, dtype=np.float32)[:, :, None]
    blank = _digests.digest_of_arrays([0 * rows[0]])
    noticed = [n for n in range(40) if _digests.digest_of_arrays([rows[n]]) != blank]
    assert noticed == list(range(0, 40, 4))


def test_a_resume_on_other_values_is_not_exact_and_says_why():
    def resume(epochs, path="x.npy"):
        text = f"TrainerConfig.data_ctor = @arrays\narrays.inputs = '{path}'\n"
        runs.train("run", f"{NUMBERED}{text}arrays.targets = 'y.npy'", num_iterations=epochs)
        return runs.status("run")["exact_resume"]

    np.save("x.npy", column(1))
    np.save("y.npy", LABELS)
    state_dict = Dataset.state_dict

    def as_first_released(dataset):
        return {key: value for key, value in state_dict(dataset).items() if key != "digests"}

    with mock.patch.object(Dataset, "state_dict", as_first_released):
        resume(1)
    assert resume(2)
    Path(shutil.copy("x.npy", "copy.npy")).touch()
    assert resume(3, "copy.npy")
    np.save("x.npy", column(2))
    assert not resume(4)
    reasons = runs.status("run")["inexact_resumes"][0]["reasons"]
    assert reasons == ["the contents of the data's train samples have changed"]
