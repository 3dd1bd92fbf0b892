import collections
import io
import random

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from alf_like.core._plain import _TAG, NotPlain, decode, encode


def reloaded(value):
    file = io.BytesIO()
    torch.save(encode(value), file)
    file.seek(0)
    return decode(torch.load(file, weights_only=True))


scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers(), st.binary()
) | st.text("a\0é\ud800\U0001f600")
keys = st.integers() | st.binary() | st.tuples(st.integers(), st.booleans())
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.builds(collections.deque, st.lists(inner), st.none() | st.integers(0, 3)),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(collections.OrderedDict),
    ),
    max_leaves=10,
)


@given(values)
@example([{(1, 2)}, frozenset([b""]), set(), collections.Counter("aab")])
@example(collections.defaultdict(list, a=[1]))
@example((_TAG, "set", [1]))
@example({"shape": torch.Size([2, 3])})
@example({-(2**3000): 2**3000})
def test_python_data_comes_back_with_its_types(value):
    assert repr(reloaded(value)) == repr(value)


@given(
    numpy_strategies.arrays(
        numpy_strategies.scalar_dtypes() | st.sampled_from(["U3", "S2"]).map(np.dtype),
        numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_arrays_come_back_equal_and_writable(array):
    result = reloaded(array.T)
    np.testing.assert_array_equal(result, array.T, strict=True)
    assert type(result) is np.ndarray
    assert result.flags.writeable


@pytest.mark.parametrize(
    "scalar", [np.float64(0.1), np.int8(-3), np.True_, np.str_(""), np.datetime64("2020-01")]
)
def test_numpy_scalars_keep_their_type(scalar):
    assert repr(reloaded(scalar)) == repr(scalar)


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(1), lambda g: g.gauss(0, 1)),
        (np.random.RandomState(1), lambda g: g.normal()),
        (torch.Generator().manual_seed(1), lambda g: torch.randn((), generator=g)),
        *(
            (np.random.Generator(getattr(np.random, name)(1)), lambda g: g.random(dtype="float32"))
            for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
        ),
    ],
)
def test_generators_go_on_where_they_were(generator, draw):
    draw(generator)
    restored = reloaded(generator)
    assert [draw(restored) for _ in range(3)] == [draw(generator) for _ in range(3)]


def test_tensors_are_shared_unless_a_copy_is_asked_for():
    tensor = torch.zeros(())
    shared, copied = encode([tensor]), encode([tensor], copy_tensors=True)
    tensor += 1
    assert (shared[0], copied[0], reloaded(tensor)) == (1, 0, 1)


@pytest.mark.parametrize(
    "value", [object(), len, np.array([None]), collections.defaultdict(lambda: 1)]
)
def test_objects_that_are_not_data_are_refused(value):
    with pytest.raises(NotPlain, match="not plain data"):
        encode({"key": [value]})


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(NotPlain, match="refers to itself"):
        encode(loop)
