import numpy as np
import pytest
import runs
import torch
from PIL import Image
from torch.utils.data import ChainDataset, Dataset, Subset, TensorDataset
from toy_supervised import NUMBERED

import alf_like
from alf_like.core.errors import ConfigError
from alf_like.data.sources.datasets import as_data, torch_dataset

BOTH = np.array([0, 1])


class Pets(Dataset):
    classes, targets = ["dog", "cat"], [1, 0, 0, 1]

    def __init__(self):
        self.read = set()

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.read.add(index)
        return np.full(2, index, float), self.targets[index]


def test_declared_targets_and_classes_spare_reading_the_samples():
    pets = Pets()
    data = torch_dataset(Subset(pets, [2, 3]), test=Pets)
    assert (data.format.class_names, data.train.labels.tolist()) == (("dog", "cat"), [0, 1])
    assert (pets.read, len(data.test), data.train.is_random) == ({2}, 4, True)


def test_declared_targets_are_not_trusted_under_a_target_transform():
    class Shifted(Pets):
        target_transform = staticmethod(lambda target: 5 - target)

        def __getitem__(self, index):
            return 0.0, self.target_transform(self.targets[index])

    data = as_data(Shifted())
    assert (data.format.class_names, data.train.labels.tolist()) == (("4", "5"), [0, 1, 1, 0])


def test_a_bare_dataset_is_wrapped_and_data_passes_through():
    data = as_data(TensorDataset(torch.zeros(3, 2), torch.ones(3, 4, dtype=torch.float64)))
    assert (data.format.class_names, data.format.target_shape) == (None, (4,))
    assert data.train.take(BOTH)[1].dtype == torch.float32
    assert as_data(data) is data


def test_nested_inputs_are_stacked():
    pairs = [({"x": np.full(2, n / 2), "y": (torch.tensor(n), [n, n])}, n) for n in (0, 1)]
    data = as_data(pairs)
    inputs, _ = data.train.take(BOTH)
    assert data.format.inputs == {"x": ["float32", [2]], "y": (["int64", []], ["int64", [2]])}
    assert (inputs["x"].tolist(), inputs["y"][0].tolist()) == ([[0, 0], [0.5, 0.5]], [0, 1])


def test_texts_stay_a_list_and_unlabeled_samples_may_be_bare():
    data = torch_dataset([("good", "yes"), ("bad", "no")], unlabeled=["so so", ("fine", -1)])
    texts, targets = data.train.take(BOTH)
    assert (data.format.kind, texts, targets.tolist()) == ("text", ["good", "bad"], [1, 0])
    assert data.unlabeled.take(BOTH) == (["so so", "fine"], None)


def test_pil_images_are_brought_to_one_shape():
    data = as_data([(Image.new("L", (4, 2), 9), 0), (Image.new("RGB", (8, 6), "red"), 1)])
    images, _ = data.train.take(BOTH)
    assert (data.format.kind, images.shape) == ("image", (2, 3, 4, 6))
    assert images[:, :, 0, 0].tolist() == [[9, 9, 9], [255, 0, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": ChainDataset([])}, "map-style"),
        ({"train": []}, "empty"),
        ({"train": [torch.zeros(2)]}, "sample 0 is no pair"),
        ({"train": [(object(), 0)]}, "not made of numbers"),
        ({"train": [([0.0], 0), ([0.0, 0.0], 1)]}, "input of sample 1"),
        ({"train": [(0.0, 0), (0.0, None)]}, "target of sample 1"),
        ({"train": [(0.0, 0.5), (0.0, np.nan)]}, "target of sample 1"),
        ({"train": [(0.0, 0), (0.0, 2)], "class_names": ["a", "b"]}, "sample 1 has the class 2"),
        ({"train": Pets, "test": [(np.zeros(2), 7)]}, r"torch_dataset.test\): sample 0"),
        ({"train": [(0.0, 0)] * 100_001}, "torch_dataset.class_names"),
    ],
)
def test_bad_datasets_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        torch_dataset(**arguments).train.take(BOTH)


TARGETS = {
    "numbers": torch.arange(20.0),
    "vectors": torch.arange(40.0).reshape(20, 2).double(),
    "bfloat16": torch.arange(20.0).bfloat16(),
    "with gradient": torch.arange(20.0, requires_grad=True),
}


@alf_like.configurable
def tensor_targets(name):
    return TensorDataset(torch.ones(20, 3), TARGETS[name])


@pytest.mark.parametrize("name", TARGETS)
def test_regression_on_tensor_targets_trains_and_resumes(name):
    text = f"{NUMBERED}TrainerConfig.data_ctor = @tensor_targets\ntensor_targets.name = '{name}'"
    for epochs in (1, 2):
        runs.train("run", text, num_iterations=epochs)
    assert runs.status("run")["exact_resume"]
    assert alf_like.load_model("run").predict(np.ones((20, 3))).shape == TARGETS[name].shape


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
def test_classes_may_be_an_array(kind):
    pets = Pets()
    pets.classes = kind([0, 1])
    assert torch_dataset(pets).format.class_names == ("0", "1")
