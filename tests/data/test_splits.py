import numpy as np
import pytest
import torch

from alf_like.core.errors import ConfigError
from alf_like.data.samples import Data, DataFormat, Samples
from alf_like.data.sources.arrays import arrays
from alf_like.data.splits import fingerprint, split_data

FORMAT = DataFormat("text", None, ("a", "b", "c"))


class Texts(Samples):
    def __init__(self, texts, labels=None):
        self.texts, self.labels = texts, None if labels is None else np.array(labels)

    def __len__(self):
        return len(self.texts)

    def take(self, indices):
        targets = None if self.labels is None else torch.tensor(self.labels[indices])
        return [self.texts[index] for index in indices], targets

    def keys(self):
        return self.texts


def texts(*sizes, **splits):
    pairs = [(f"{label}-{n}", label) for label, size in enumerate(sizes) for n in range(size)]
    return Data(FORMAT, Texts(*zip(*pairs)), **splits)


def places(data):
    names = ("train", "validation", "test")
    return {(key, name) for name in names for key in iter(getattr(data, name).keys())}


def counts(samples):
    return np.bincount(samples.labels).tolist()


def test_splits_are_stratified_and_hold_every_sample_once():
    data = split_data(texts(200, 50, 10))
    assert [counts(data.train), counts(data.validation), counts(data.test)] == [
        [140, 35, 7],
        [20, 5, 1],
        [40, 10, 2],
    ]
    assert len(dict(places(data))) == 260
    inputs, targets = data.test.take(np.array([51, 0]))
    assert [int(text[0]) for text in inputs] == targets.tolist() == [2, 0]


def test_splits_follow_their_seed_and_not_the_order_of_samples():
    data = texts(40, 40)
    backwards = Data(FORMAT, Texts(data.train.texts[::-1], data.train.labels[::-1]))
    assert places(split_data(data)) == places(split_data(backwards))
    assert places(split_data(data)) != places(split_data(data, seed=1))


def test_an_added_sample_moves_almost_no_other():
    for size in range(100, 120):
        before, after = (places(split_data(texts(n, 70, 30))) for n in (size, size + 1))
        assert len(before - after) <= 4


def test_equal_keys_stay_together_and_every_class_keeps_a_training_sample():
    keys = [str(n % 20) for n in range(60)]
    for seed in range(10):
        data = split_data(Data(FORMAT, Texts(keys, [0] * 58 + [1, 2])), 0.4, 0.4, seed)
        assert len(places(data)) == 20
        assert set(data.train.labels) == {0, 1, 2}


def test_given_splits_are_kept_and_a_share_of_zero_carves_none():
    given = texts(20, 20, test=Texts(["x"], [0]))
    data = split_data(given, validation_share=0)
    assert (data.test, data.validation, len(data.train)) == (given.test, None, 40)


def test_num_labels_is_balanced_and_the_rest_joins_the_unlabeled():
    data = split_data(texts(50, 10, 2, unlabeled=Texts(["x", "y"])), 0, 0, num_labels=10)
    assert counts(data.train) == [4, 4, 2]
    keys, order = data.unlabeled.keys(), np.array([9, 1, 30, 0])
    assert len({*keys, *data.train.keys()}) == 64
    assert data.unlabeled.take(order) == ([keys[index] for index in order], None)


def test_unlabeled_tensors_come_in_the_order_asked_for():
    given = arrays(np.arange(9.0), np.arange(9.0), unlabeled_inputs=[-1.0, -2.0])
    unlabeled = split_data(given, 0, 0, num_labels=3).unlabeled
    rest = float(unlabeled.keys()[2])
    assert unlabeled.take(np.array([2, 1, 0]))[0].tolist() == [rest, -2, -1]


def test_max_samples_keeps_proportions_and_rare_classes():
    data = split_data(texts(300, 100, 1, test=texts(90, 90).train), 0, max_samples=41)
    assert (counts(data.train), len(data.test)) == ([30, 10, 1], 41)


@pytest.mark.parametrize(
    ("sizes", "arguments", "parameter"),
    [
        ((9, 9), {"test_share": 0.9}, "test_share"),
        ((2, 1), {}, "validation_share"),
        ((9, 9), {"num_labels": 1}, "num_labels"),
        ((9, 9), {"num_labels": 18}, "num_labels"),
    ],
)
def test_impossible_splits_are_refused(sizes, arguments, parameter):
    with pytest.raises(ConfigError, match=f"split_data.{parameter}"):
        split_data(texts(*sizes), **arguments)


def test_fingerprint_notices_keys_labels_and_splits():
    def variants():
        yield Data(FORMAT, Texts(["a", "b"], [0, 1]))
        yield Data(FORMAT, Texts(["a", "c"], [0, 1]))
        yield Data(FORMAT, Texts(["a", "b"], [1, 0]))
        yield Data(FORMAT, Texts(["a"], [0]), test=Texts(["b"], [1]))
        yield Data(FORMAT, Texts(["a"], [0]), validation=Texts(["b"], [1]))

    assert len({fingerprint(data) for data in (*variants(), *variants())}) == 5
