"""Layers that have kernels of ours give torch's values and gradients, and leave nothing to it."""

import copy
import math

import pytest
import torch
from graphs import assert_matches_torch, compiled
from torch import nn
from torch.nn import functional

from alf_like._capture.refusals import Untraceable

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def normal(*shape, last=False):
    """With `last`, the second axis is the innermost."""
    x = torch.randn(shape)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x).requires_grad_()


def with_gradients(layer, *inputs):
    """A function for the layer's output, and the gradients of its inputs and its parameters."""
    parameters = list(layer.parameters()) if isinstance(layer, nn.Module) else []
    for parameter in parameters:
        parameter.detach().add_(torch.randn_like(parameter) / 4)
    wanted = [tensor for tensor in (*inputs, *parameters) if tensor.requires_grad]
    direction = torch.randn_like(layer(*inputs))

    def function():
        output = layer(*inputs)
        return [output, *torch.autograd.grad(output, wanted, direction)]

    return function


def assert_all_match(*cases):
    """In one graph, which is quicker to build than many."""
    functions = [with_gradients(*case) for case in cases]
    program = assert_matches_torch(lambda: [x for f in functions for x in f()], **TOLERANCE)
    assert not program.left_to_torch


def test_layer_and_group_norms_match():
    assert_all_match(
        (nn.LayerNorm(75), normal(2, 3, 75)),
        (nn.LayerNorm([4, 4], bias=False), normal(130, 4, 4, last=True)),
        (nn.LayerNorm(32, elementwise_affine=False), normal(32)),
        (nn.LayerNorm(96), normal(2, 3, 96)),
        (nn.LayerNorm(64).requires_grad_(False), normal(3, 64)),
        (nn.LayerNorm(5).double(), normal(3, 5).double()),
        (nn.RMSNorm(9), normal(4, 9)),
        (nn.GroupNorm(2, 6), normal(3, 6, 4, 5, last=True)),
        (nn.GroupNorm(3, 6, affine=False), normal(3, 6)),
    )


def test_layer_norm_keeps_its_precision_far_from_zero_and_passes_on_what_is_not_finite():
    x = torch.randn(4, 40) + 30
    x[1, 3], x[2, 31] = math.nan, math.inf
    parts = (x[:, :size].clone().requires_grad_() for size in (32, 40))
    assert_all_match(*((nn.LayerNorm(part.shape[1]), part) for part in parts))


def test_batch_norms_match():
    frozen = nn.BatchNorm2d(9)
    frozen(normal(4, 9, 2, 2) * 3 + 1)
    assert_all_match(
        (nn.BatchNorm1d(10, track_running_stats=False), normal(7, 10)),
        (nn.BatchNorm2d(8, track_running_stats=False), normal(5, 8, 9, 7, last=True)),
        (nn.InstanceNorm1d(3), normal(2, 3, 11)),
        (frozen.eval(), normal(2, 9, 3, 3)),
    )


def test_batch_norm_keeps_torchs_running_statistics():
    ours, x = nn.BatchNorm2d(3, momentum=0.3), normal(4, 3, 2, 5) * 2 + 1
    theirs, program = copy.deepcopy(ours), compiled(lambda: [ours(x)])
    for _ in range(3):
        torch.testing.assert_close(program(), [theirs(x)])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_convolutions_match():
    assert_all_match(
        (nn.Conv2d(4, 16, 3), normal(9, 4, 10, 10, last=True)),
        (nn.Conv2d(3, 20, (3, 2), (2, 3), (1, 2), bias=False), normal(2, 3, 8, 7)),
        (nn.Conv2d(32, 5, 5, padding=4, dilation=2), normal(1, 32, 3, 4, last=True)),
        (nn.Conv2d(5, 70, 2), normal(2, 5, 5, 5)),
        (nn.Conv1d(2, 32, 1, 2), normal(3, 2, 6)),
        (nn.ConvTranspose2d(3, 2, 3, 2, 1, output_padding=1), normal(2, 3, 4, 3)),
    )


def test_convolution_spreads_a_nan_over_its_windows_and_no_further():
    x = torch.randn(2, 3, 7, 7)
    x[0, 1, 0, 6], x[1, 2, 3, 3] = math.nan, math.inf
    assert_all_match((nn.Conv2d(3, 4, 3, 2), x.requires_grad_()))


def test_threads_change_no_bit_of_a_small_convolution():
    function = with_gradients(nn.Conv2d(16, 16, 3), normal(20, 16, 9, 9))
    results, before = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(compiled(function)())
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
def test_the_largest_of_integers_may_be_the_lowest_that_there_is(dtype):
    x = torch.full((1, 1, 4, 4), torch.iinfo(dtype).min, dtype=dtype)
    assert_matches_torch(lambda: list(functional.max_pool2d(x, 2, return_indices=True)))


def test_a_transformer_that_zeroes_its_padding_is_refused_and_the_remedy_works():
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]])

    def encoding(**options):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 1, **options).eval()
        return torch.no_grad()(lambda: [encoder(x, src_key_padding_mask=padding)])

    with pytest.raises(Untraceable, match="enable_nested_tensor=False"):
        compiled(encoding())
    assert_matches_torch(encoding(enable_nested_tensor=False))


def test_pooling_matches():
    ties = torch.randint(3, (2, 3, 5, 6)).log()  # A third is minus infinity.
    ties[0, 0, 1, 1:3] = math.nan
    assert_all_match(
        (nn.MaxPool2d(3, 2, 1), ties.requires_grad_()),
        (nn.MaxPool2d(2), normal(2, 8, 5, 4, last=True)),
        (nn.MaxPool1d(2, 1, dilation=2), normal(3, 7)),
        (nn.AvgPool2d((2, 3), 2, 1), normal(2, 3, 5, 6)),
        (nn.AvgPool1d(2), normal(2, 3, 7)),
    )


def test_attention_matches_with_masks_and_queries_that_see_nothing():
    mask = torch.rand(2, 1, 3, 5) < 0.6
    mask[0, 0, 1] = False

    def attention(**options):
        return lambda *inputs: functional.scaled_dot_product_attention(*inputs, **options)

    assert_all_match(
        (attention(attn_mask=mask), normal(2, 2, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 4)),
        (attention(is_causal=True, scale=0.3), *(normal(1, 2, n, 8) for n in (9, 11, 11))),
        (attention(attn_mask=mask[0]), normal(2, 3, 4), normal(2, 5, 4), normal(2, 5, 6)),
    )


def test_transformer_layer_matches():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, activation="gelu", batch_first=True)
    future, padding = torch.ones(9, 9).triu(1).bool(), torch.arange(9) >= torch.tensor([[9], [4]])
    layer.register_forward_pre_hook(lambda _, inputs: (*inputs, future, padding))
    assert_all_match((layer, normal(2, 9, 8)))
