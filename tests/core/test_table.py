import mmap

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from alf_like.core._table import Table
from alf_like.core.specs import TensorSpec

DTYPES = ["bool", "uint8", "int16", "float32", "int64", "float64"]
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
specs = st.lists(st.builds(TensorSpec, shapes, st.sampled_from(DTYPES)), min_size=1, max_size=5)


def fill(table):
    random = np.random.default_rng(0)
    values = [random.uniform(0, 99, x.shape).astype(x.dtype) for x in table.arrays]
    for array, value in zip(table.arrays, values):
        array[...] = value
    return values


@given(specs)
def test_leaves_do_not_overlap_and_copying_a_row_of_bytes_copies_them_all(spec):
    table = Table(spec, (3, 2))
    assert not table.bytes.any()
    tensors, values = table.tensors, fill(table)
    table.bytes[0] = table.bytes[2]
    for leaf, tensor, value in zip(spec, tensors, values):
        assert (value.shape, value.dtype) == ((3, 2, *leaf.shape), leaf.dtype)
        np.testing.assert_array_equal(tensor.numpy(), value[[2, 1, 2]], strict=True)


@given(specs, specs)
def test_tables_whose_specs_begin_alike_agree_on_the_first_bytes(first, rest):
    short, long = Table(first, (2,)), Table(first + rest, (2,))
    values = fill(short)
    long.bytes[:, : short.used_bytes] = short.bytes[:, : short.used_bytes]
    assert all(map(np.array_equal, long.arrays, values))
    assert not any(array.any() for array in long.arrays[len(first) :])


@given(specs)
def test_tables_on_one_mapping_show_the_same_rows(spec):
    memory = mmap.mmap(-1, 4096)
    values = fill(Table(spec, (2,), memory))
    assert all(map(np.array_equal, Table(spec, (2,), memory).arrays, values))


@given(specs)
def test_memory_is_aligned(spec):
    table = Table(spec, (3,))
    assert table.bytes.ctypes.data % 64 == 0
    assert all(array.flags.aligned for array in table.arrays)
