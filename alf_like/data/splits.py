"""Seeded, stratified splits that hardly change when samples are added or removed."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from alf_like.core._configurable import configurable
from alf_like.core.checks import Count, Fraction, PositiveCount
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, map_structure
from alf_like.data.samples import Data, Indices, Samples

_SPLITS = ("train", "validation", "test", "unlabeled")


@configurable(denylist=["data"])
def split_data(
    data: Data,
    validation_share: Fraction = 0.1,
    test_share: Fraction = 0.2,
    seed: Count = 0,
    num_labels: PositiveCount | None = None,
    max_samples: PositiveCount | None = None,
) -> Data:
    """`data`, with the splits that it lacks carved out of its training samples.

    Samples with equal keys stay together, and every class keeps a training sample.

    Args:
        validation_share: Of the given training samples. 0 carves no split.
        test_share: Likewise.
        seed: Chooses the splits. The run's seed has no part in them.
        num_labels: Keep this many training labels, balanced over classes. The other training
            samples become unlabelled ones.
        max_samples: First cut every given split down to this many, for quick trials.
    """
    if max_samples is not None:
        given = {name: samples for name in _SPLITS if (samples := getattr(data, name))}
        cut = {name: _at_most(samples, max_samples, seed) for name, samples in given.items()}
        data = Data(data.format, **cut)
    shares = {"test": test_share, "validation": validation_share}
    missing = {name: share for name, share in shares.items() if share and not getattr(data, name)}
    if missing:
        data = dataclasses.replace(data, format=data.format, **_carve(data.train, missing, seed))
    return data if num_labels is None else _hide_labels(data, num_labels, seed)


def fingerprint(data: Data) -> str:
    """A digest of the class names and of every split's keys and labels."""
    digest = hashlib.sha256(json.dumps(data.format.class_names).encode())
    for name in _SPLITS:
        if (samples := getattr(data, name)) is not None:
            labels = None if samples.labels is None else samples.labels.tolist()
            digest.update(json.dumps([name, list(samples.keys()), labels]).encode())
    return digest.hexdigest()


def _hashes_and_labels(samples: Samples, salt: str) -> tuple[Indices, Indices]:
    """Without labels, all samples are of one class."""
    salted = (f"{salt}/{key}".encode(errors="surrogatepass") for key in iter(samples.keys()))
    digests = b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in salted)
    labels = np.zeros(len(samples), np.int64) if samples.labels is None else samples.labels
    return np.frombuffer(digests, "<u8"), labels


def _ranks(hashes: Indices, labels: Indices) -> tuple[Indices, Indices]:
    """Each sample's place in its class, by hash, and the size of that class."""
    order = np.lexsort((hashes, labels))
    sizes = np.bincount(labels)
    return np.argsort(order) - (sizes.cumsum() - sizes)[labels], sizes[labels]


def _at_most(samples: Samples, count: int, seed: int) -> Samples:
    if len(samples) <= count:
        return samples
    hashes, labels = _hashes_and_labels(samples, f"subset {seed}")
    ranks, sizes = _ranks(hashes, labels)
    return _Subset(samples, np.lexsort((hashes, ranks / sizes))[:count])


def _carve(train: Samples, shares: dict[str, float], seed: int) -> dict[str, Samples]:
    parameters = [f"split_data.{name}_share" for name in shares]
    if sum(shares.values()) >= 1:
        raise ConfigError(
            f"{' + '.join(parameters)} is {sum(shares.values()):g}, which leaves nothing to "
            "train on. Make it less than 1.",
            parameters[0],
        )
    hashes, labels = _hashes_and_labels(train, f"split {seed}")
    # Samples with one key form a group, which counts as one sample of its lowest class.
    group_hashes, groups = np.unique(hashes, return_inverse=True)
    group_labels = np.full(len(group_hashes), labels.max(initial=0))
    np.minimum.at(group_labels, groups, labels)
    ranks, sizes = _ranks(group_hashes, group_labels)
    # Every stretch of this order holds the classes in proportion.
    order = np.lexsort((group_hashes, (ranks + 0.5) / sizes))
    class_ranks, class_sizes = _ranks(hashes, labels)
    spare = order[~np.isin(order, groups[class_ranks == class_sizes - 1])]

    splits: dict[str, Samples] = {}
    is_train = np.ones(len(train), bool)
    for (name, share), parameter in zip(shares.items(), parameters):
        chosen, spare = np.split(spare, [max(1, round(share * len(order)))])
        if not len(chosen):
            raise ConfigError(
                f"{len(order)} distinct samples are too few for a {name} split, since every "
                f"class keeps one to train on. Add samples, or set {parameter} = 0. If the "
                "targets are values to regress on, give them as floats.",
                parameter,
            )
        is_chosen = np.isin(groups, chosen)
        splits[name] = _Subset(train, np.flatnonzero(is_chosen))
        is_train &= ~is_chosen
    return {**splits, "train": _Subset(train, np.flatnonzero(is_train))}


def _hide_labels(data: Data, count: int, seed: int) -> Data:
    hashes, labels = _hashes_and_labels(data.train, f"labels {seed}")
    num_classes = len(np.unique(labels))
    if not num_classes <= count <= len(labels):
        raise ConfigError(
            f"split_data.num_labels must be from {num_classes} (one for each class) to "
            f"{len(labels)} (all training samples), not {count}.",
            "split_data.num_labels",
        )
    kept, hidden = np.split(np.lexsort((hashes, _ranks(hashes, labels)[0])), [count])
    parts = [part for part in (data.unlabeled, _Subset(data.train, hidden)) if part]
    return dataclasses.replace(
        data, train=_Subset(data.train, kept), unlabeled=_Unlabeled(parts) if parts else None
    )


class _Subset(Samples):
    """The samples at `indices`, in their original order."""

    def __init__(self, samples: Samples, indices: Indices) -> None:
        self._samples, self._indices = samples, np.sort(indices)
        self.labels = None if samples.labels is None else samples.labels[self._indices]
        self.is_random = samples.is_random

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, indices: Indices) -> tuple[Nest, Tensor | None]:
        return self._samples.take(self._indices[indices])

    def keys(self) -> Sequence[str]:
        keys = self._samples.keys()
        return [keys[index] for index in self._indices.tolist()]


class _Unlabeled(Samples):
    """The inputs of `parts`, one after another, without their targets."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self.is_random = any(part.is_random for part in parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Indices) -> tuple[Nest, None]:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        batches = [
            self._parts[owner].take(indices[owners == owner] - self._starts[owner])[0]
            for owner in np.unique(owners)
        ]
        order = np.argsort(np.argsort(owners, kind="stable"))
        if isinstance(batches[0], list):
            texts = [text for batch in batches for text in batch]
            return [texts[index] for index in order], None
        return map_structure(lambda *pieces: torch.cat(pieces)[order], *batches), None

    def keys(self) -> Sequence[str]:
        return [key for keys in (part.keys() for part in self._parts) for key in keys]
