"""Digests of what samples hold, with a limit to the reading, so that a run starts quickly."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from alf_like.core._streams import isolated_streams
from alf_like.core.nest import flatten
from alf_like.data.samples import Samples

_MAX_BYTES = 2**27
_BLOCK_BYTES = 2**18
_MAX_FILES = 20_000
_MAX_SAMPLES = 10_000
_MAX_SECONDS = 2.0


def digests(samples: Samples) -> list[str]:
    """One for each batch that there was time for, so only their common start can be compared."""
    found: list[str] = []
    # A sample that cannot be read is reported when the run needs it.
    with isolated_streams(seed=0), contextlib.suppress(Exception):
        own = samples._digest()
        for digest in _of_batches(samples) if own is None else [own]:
            found.append(digest)
    return found


def _of_batches(samples: Samples) -> Iterator[str]:
    order, deadline = _shuffled(len(samples))[:_MAX_SAMPLES], time.monotonic() + _MAX_SECONDS
    done = num_bytes = 0
    while done < len(order) and num_bytes < _MAX_BYTES and time.monotonic() < deadline:
        batch = order[done : done + 1 + done // 4]
        pieces = [_bytes(leaf) for leaf in flatten(samples.take(batch))]
        yield _digest(pieces)
        done, num_bytes = done + len(batch), num_bytes + sum(map(len, pieces))


def digest_of_arrays(arrays: Iterable[Any]) -> str:
    """Of every row, or of blocks of rows that are spread evenly over a large array."""

    def blocks(array: Any) -> Iterator[bytes]:
        row_bytes = max(1, array.nbytes // len(array))
        length = max(1, _BLOCK_BYTES // row_bytes)
        stride = length * max(1, -(-array.nbytes // _MAX_BYTES))
        return (_bytes(array[start : start + length]) for start in range(0, len(array), stride))

    return _digest(block for array in arrays for block in blocks(array))


def digest_of_files(paths: Sequence[str | os.PathLike[str]]) -> str:
    """Of every file's size, and of the bytes of as many as the limits allow. Times do not count."""

    def pieces() -> Iterator[bytes]:
        yield _bytes(sizes := np.array([os.stat(path).st_size for path in paths], np.int64))
        order = _shuffled(len(paths))[:_MAX_FILES]
        for index in order[: 1 + np.searchsorted(sizes[order].cumsum(), _MAX_BYTES)]:
            with open(paths[index], "rb") as file:
                yield file.read()

    return _digest(pieces())


def _shuffled(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # The same in every version of NumPy.


def _bytes(leaf: Any) -> bytes:
    if isinstance(leaf, str):
        return leaf.encode(errors="surrogatepass") + b"\0"
    if isinstance(leaf, torch.Tensor):
        leaf = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
    array = np.asarray(leaf)
    return b"" if array.dtype.hasobject else array.tobytes()  # Of objects, those are addresses.


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]
