"""The matrix product is right for every shape, layout and vector width."""

import ctypes
import functools
import itertools
import math

import pytest
import torch
from graphs import assert_matches_torch
from hypothesis import given, settings
from hypothesis import strategies as st

from alf_like._capture.cpu import library


@functools.cache
def kernel(lanes):
    source = f"#define LANES {lanes}\n{library.bundled('matmul.cpp')}"
    return library.load(source, fuses_multiply_add=True).matmul


def multiply(lanes, a, b, start, out):
    start_strides = (0, 0) if start is None else start.stride()
    strides = (ctypes.c_long * 8)(*a.stride(), *b.stride(), *start_strides, *out.stride())
    sizes = map(ctypes.c_long, (*out.shape, len(b)))
    pointers = (ctypes.c_void_p(0 if x is None else x.data_ptr()) for x in (a, b, start, out))
    kernel(lanes)(*sizes, *pointers, strides)
    return out


LAYOUTS = [
    lambda make, rows, columns: make(rows, columns),
    lambda make, rows, columns: make(columns, rows).T,
    lambda make, rows, columns: make(rows, 2 * columns + 1)[:, 1::2],
    lambda make, rows, columns: make(rows + 1, columns + 3)[1:, 3:],
    lambda make, rows, columns: make(1, columns).expand(rows, columns),
    lambda make, rows, columns: make(rows, 1).expand(rows, columns),
]
sizes = st.integers(1, 40) | st.sampled_from([1, 2, 4, 64, 100, 128, 200, 256, 259, 520])
layouts = st.sampled_from(LAYOUTS)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@settings(max_examples=300)
@given(
    st.tuples(sizes, sizes, sizes) | st.tuples(*[st.sampled_from([128, 136, 139, 264])] * 3),
    st.tuples(layouts, layouts, st.none() | layouts, st.sampled_from(LAYOUTS[:4])),
    st.booleans(),
)
def test_product_of_whole_numbers_is_exact(lanes, shape, chosen, after_relu):
    (m, n, k), generator = shape, torch.Generator().manual_seed(0)
    made = []

    def make(*size):
        made.append(torch.randint(-4, 5, size, generator=generator).float())
        return made[-1].relu_() if after_relu else made[-1]

    a, b = chosen[0](make, m, k), chosen[1](make, k, n)
    start, out = chosen[2] and chosen[2](make, m, n), chosen[3](make, m, n)
    around = made[-1].sum() - out.sum()
    assert torch.equal(multiply(lanes, a, b, start, out), a @ b + (0 if start is None else start))
    assert made[-1].double().sum() - out.double().sum() == around


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_skipping_zeros_changes_no_number_and_hides_no_nan(lanes, layout):
    make = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    a, b = layout(make, 64, 236).relu(), make(236, 128)
    a[:, [5, 230]], a[3, 9], b[5, 70], b[230, 2] = 0, math.nan, math.inf, math.nan
    whole = multiply(lanes, a, b, None, torch.empty(64, 128))
    # So few rows at a time are never searched for zeros.
    strips = torch.cat([multiply(lanes, x, b, None, torch.empty(16, 128)) for x in a.split(16)])
    torch.testing.assert_close(whole, strips, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(whole.isnan(), (a @ b).isnan()) and whole[:, 70].isnan().all()


@pytest.mark.parametrize("lanes", [8, 16])
def test_gradient_of_a_weight_is_exact_where_only_the_input_has_zeros(lanes):
    generator = torch.Generator().manual_seed(0)
    make = lambda *size: torch.randint(-4, 5, size, generator=generator).float()  # noqa: E731
    a, b, start = (2 * make(70, 400) + 1).T, make(70, 270).relu(), make(400, 270)
    assert torch.equal(multiply(lanes, a, b, start, torch.empty(400, 270)), start + a @ b)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_infinity_counts_once_in_a_sum_that_ends_within_a_vector(lanes):
    a, b = torch.ones(21, 21).fill_diagonal_(math.inf), torch.ones(3, 21).T
    assert multiply(lanes, a, b, None, torch.empty(21, 3)).unique().tolist() == [math.inf]


def test_graph_computes_products_of_few_terms_exactly():
    generator = torch.Generator().manual_seed(0)
    make = lambda *size: torch.randint(-4, 5, size, generator=generator).float()  # noqa: E731
    cases = [
        (make(n), layout(make, m, k), layout(make, k, n))
        for (m, n, k), layout in zip([(5, 9, 1), (9, 17, 2), (9, 1, 3), (2, 16, 4)] * 2, LAYOUTS)
    ]
    left, right = make(3, 9, 4), make(3, 10, 4).mT
    products = lambda: [left @ right, *(c.addmm(a, b).relu() for c, a, b in cases)]  # noqa: E731
    assert not assert_matches_torch(products, rtol=0, atol=0).left_to_torch


@pytest.mark.slow
def test_graph_multiplies_whole_numbers_exactly_in_each_layout():
    generator = torch.Generator().manual_seed(0)
    make = lambda *size: torch.randint(-4, 5, size, generator=generator).float()  # noqa: E731
    shapes = [(1, 3, 5), (7, 2, 300), (3, 40, 9), (13, 17, 33), (64, 128, 64), (259, 24, 260)]
    cases = [
        (make(n), left(make, m, k), right(make, k, n))
        for (m, n, k), left, right in itertools.product(shapes, LAYOUTS[:4], LAYOUTS[:4])
    ]
    products = lambda: [x for c, a, b in cases for x in (a @ b, c.addmm(a, b))]  # noqa: E731
    assert not assert_matches_torch(products, rtol=0, atol=0).left_to_torch
