"""Supervised algorithms whose answers show what they were given, and data for them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from runs import train
from toy_supervised import TwoLayers

import alf_like
from alf_like import Prediction, TensorSpec
from alf_like.data.sources.arrays import arrays


@alf_like.configurable
class Spy(TwoLayers):
    """`given` has each batch of raw inputs. Its uncertainty is one random draw for a batch."""

    given = []

    def __init__(self, input_spec, target_spec, vote=None):
        is_simple = isinstance(input_spec, TensorSpec)
        super().__init__(input_spec if is_simple else TensorSpec((1,)), target_spec)
        self.vote = vote

    def prepare_inputs(self, inputs):
        Spy.given.append(inputs)
        print("preparing")
        if isinstance(inputs, list):
            return torch.tensor([[len(text)] for text in inputs]) / 10
        return inputs["x"] * inputs["n"][0] if isinstance(inputs, dict) else inputs / 255

    def predict(self, inputs):
        choice = None if self.vote is None else torch.full((len(inputs),), self.vote)
        return Prediction(super().predict(inputs).output, draw().expand(len(inputs)), choice)


@alf_like.configurable
def draw(offset=0):
    return offset + torch.rand(())


@alf_like.configurable
def falling():
    inputs = np.linspace(0, 1, 40)[:, None]
    return arrays(inputs, np.concatenate([-5 - inputs, inputs], 1))


@alf_like.configurable
def nested():
    return [({"x": [i / 10], "n": (np.array([i]),)}, i % 2) for i in range(20)]


def supervised(root, data, text="", algorithm="@Spy", **settings):
    settings = {"num_iterations": 1, "mini_batch_size": 4} | settings
    text = f"import toy_models\n{text}"
    return train(root, text, algorithm_ctor=algorithm, data_ctor=data, **settings).root_dir


def photo(path, seed=0, size=(40, 30)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(path)
    return str(path)


def image_run(folder):
    for number in range(10):
        photo(folder / "photos" / ("=cat", "dog")[number % 2] / f"{number}.jpg", number)
    text = f"image_folder.root = '{folder}/photos'\nimage_folder.size = 6"
    return supervised(folder / "run", "@image_folder", text)


def text_run(folder):
    rows = [f"{'é' * (number + 1)}:{('-1', 'up')[number % 2]}\n" for number in range(12)]
    (folder / "train.csv").write_text("review:label\n" + "".join(rows), "cp1252")
    settings = {"path": f"{folder}/train.csv", "text_column": "review"}
    settings |= {"delimiter": ":", "encoding": "cp1252"}
    text = "\n".join(f"text_table.{name} = {value!r}" for name, value in settings.items())
    return supervised(folder / "run", "@text_table", f"{text}\nSpy.vote = 0")
