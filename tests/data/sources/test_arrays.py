import importlib.util
import os
import pickle

import numpy as np
import pytest
import torch

from alf_like.core.errors import ConfigError
from alf_like.data.sources import _npy
from alf_like.data.sources.arrays import arrays, digits

X = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    ("targets", "names"),
    [
        ([10, -2, 10], ("-2", "10")),
        ([[10], [9], [10]], ("9", "10")),
        ([True, False, True], ("False", "True")),
        (np.array(["dog", "cat", "dog"], object), ("cat", "dog")),
        ([b"dog", b"cat", b"dog"], ("cat", "dog")),
    ],
)
def test_classes_are_named_after_their_values(targets, names):
    data = arrays(X, targets, X[:1], targets[:1])
    inputs, numbers = data.train.take(np.array([2, 1]))
    assert data.format.class_names == names
    assert (inputs.dtype, inputs.tolist()) == (torch.float32, [[4, 5], [2, 3]])
    assert (numbers.dtype, numbers.tolist(), data.test.labels.tolist()) == (
        torch.int64,
        [1, 0],
        [1],
    )


def test_float_targets_are_regression():
    data = arrays(torch.tensor(X), X)
    assert (data.format.class_names, data.format.target_shape) == (None, (2,))
    assert data.train.take(np.array([0]))[1].dtype == torch.float32


def test_a_file_is_not_copied_even_for_a_worker():
    np.save("x.npy", np.full((3, 10_000), 7, np.uint8))
    sent = pickle.dumps(arrays("x.npy", [0, 1, 0]).train)
    inputs, _ = pickle.loads(sent).take(np.array([1]))
    assert len(sent) < 2000
    assert (inputs.dtype, inputs[0, 0]) == (torch.uint8, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": [[0, 0], [0, 0], [0, np.nan]]}, "arrays.inputs: row 2"),
        ({"targets": [0, 1e300, 0]}, "arrays.targets: row 1"),
        ({"targets": ["a", None, "b"]}, "arrays.targets: row 1"),
        ({"targets": [0, 1]}, "2 rows, but arrays.inputs has 3"),
        ({"targets": [1, 1, 1]}, "two classes"),
        ({"targets": np.eye(3, dtype=int)}, "one-hot"),
        ({"inputs": ["a", "b", "c"]}, "Convert it to numbers"),
        ({"inputs": "absent.npy"}, r"absent.npy \(arrays.inputs\)"),
        ({"inputs": "pickled.npy"}, r"pickled.npy \(arrays.inputs\)"),
        ({"test_inputs": X}, "arrays.test_targets is not set"),
        ({"test_inputs": X, "test_targets": [0, 5, 0]}, "row 1 .* class 5"),
        ({"test_inputs": X, "test_targets": ["a", "b", "a"]}, "row 0 .* class 'a'"),
        ({"unlabeled_inputs": X.T}, r"arrays.unlabeled_inputs: .*\(3,\)"),
        ({"unlabeled_inputs": X.astype(np.uint8)}, "one type"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    np.save("pickled.npy", np.array([{}, {}, {}]))
    with pytest.raises(ConfigError, match=message):
        arrays(**{"inputs": X, "targets": [0, 1, 0], **arguments})


def test_digits_are_scaled_and_can_be_chosen():
    data = digits([7, 3])
    images, _ = data.train.take(np.arange(len(data.train)))
    assert (data.format.class_names, np.bincount(data.train.labels).tolist()) == (
        ("3", "7"),
        [183, 179],
    )
    assert (images.shape[1:], images.min(), images.max()) == ((1, 8, 8), 0, 1)
    with pytest.raises(ConfigError, match=r"digits\.classes"):
        digits([1, 10])


def test_digits_name_their_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install .*\[digits\]"):
        digits()


def test_saving_over_a_small_file_has_no_effect():
    np.save("x.npy", np.ones((3, 10_000)))
    train = arrays("x.npy", [0, 1, 0]).train
    np.save("x.npy", np.zeros(1))
    assert train.take(np.array([2]))[0].sum() == 10_000


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("length", [1, 9])
def test_a_large_file_is_read_by_rows_until_it_is_saved_over(order, length, monkeypatch):
    monkeypatch.setattr(_npy, "_MAX_LOADED_BYTES", 0)
    values, rows = np.arange(9000.0).reshape(9, 2, 500), np.array([8, 3, 4, 5, 5, 0])
    np.save("x.npy", np.array(values, ">f8", order=order))
    np.save("y.npy", np.array(list("abcabcabc")))
    os.utime("x.npy", (0, 0))
    train = arrays("x.npy", "y.npy").train
    inputs, targets = train.take(rows)
    assert np.array_equal(inputs, values[rows]) and np.array_equal(targets, rows % 3)
    np.save("x.npy", -values[:length])
    with pytest.raises(ConfigError, match=r"x\.npy: it has changed since it was opened"):
        train.take(rows)
