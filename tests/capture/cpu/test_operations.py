"""Each operation that has a kernel of ours gives what torch gives, and so does its gradient."""

import math

import pytest
import torch
from graphs import assert_matches_torch, compiled
from torch.nn import functional

from alf_like._capture.cpu import GraphFault

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-30, 30.0, -30.0, 200.0, math.inf, -math.inf, math.nan]
INDEX = torch.tensor([[2, 0, 2, 1]])
MASK = torch.arange(40).reshape(4, 10) % 3 == 0

UNARY = [
    *(torch.abs, torch.neg, torch.sign, torch.relu, torch.sqrt, torch.rsqrt, torch.reciprocal),
    *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.atanh, torch.sigmoid),
    *(torch.sin, torch.cos, torch.erf, torch.floor, torch.ceil, torch.trunc, torch.round),
    *(torch.square, torch.isnan, torch.isfinite, torch.logical_not, torch.ones_like),
    *(functional.softplus, functional.leaky_relu, functional.silu, functional.hardtanh),
    *(torch.tan, torch.asin, torch.acos, torch.atan, torch.sinh, torch.cosh, torch.lgamma),
    *(torch.log2, torch.log10, torch.exp2, torch.isinf, torch.nan_to_num, torch.frac),
    lambda x: torch.stack([x.clamp(min=0), x.clamp(max=0.5), x.clamp(-1, 1), x**3, x**1.5, 2 - x]),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum),
    *(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.logical_and),
    *(torch.hypot, torch.copysign, torch.xlogy, torch.logaddexp),
    *(torch.atan2, torch.logical_xor, lambda a, b: a.div(b, rounding_mode="trunc")),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: a.clamp(b, b + 1),
]
DIFFERENTIABLE = {
    "activations": lambda x: x.relu() + x.tanh() * x.sigmoid() + functional.softplus(x, 2.0, 3.0),
    "losses": lambda x: (
        functional.huber_loss(x, x.detach().sin() * 3, reduction="none", delta=0.7)
        + functional.mse_loss(x, x.detach().square(), reduction="none")
    ),
    "reduced_losses": lambda x: (
        functional.mse_loss(x, x.flip(0))
        + functional.smooth_l1_loss(x, x.flip(1), reduction="sum", beta=0.5)
        + functional.binary_cross_entropy_with_logits(x, x.detach().sigmoid().flip(0))
        + functional.cross_entropy(x, INDEX[0], ignore_index=0, label_smoothing=0.1)
        + functional.nll_loss(x[:, :4].T, INDEX[0], reduction="none", ignore_index=1)
    ),
    "lerp": lambda x: x.lerp(x.square(), 0.3) + x.lerp(x[0], x.sigmoid()),
    "sums": lambda x: x.sum(0) + x.mean(1, keepdim=True) + x.T.sum() + x[0].dot(x[1]) + x.norm(),
    "extremes": lambda x: x.amax(0) + x.amin(1, keepdim=True) + x.max() + x.argmax(0),
    "softmax": lambda x: x.softmax(0) * x.log_softmax(-1),
    "joining": lambda x: torch.cat(
        [x[:, 1::3], torch.stack([x[:, -1], x[:, 0]], -1), torch.ones(0)], 1
    ),
    "moments": lambda x: x.var(0) + x.std(1, correction=0, keepdim=True) + sum(torch.var_mean(x)),
    "norms": lambda x: x.norm(1, 1) + x.norm(math.inf, 1) + x @ x[0],
    "best": lambda x: sum(x.max(0)) + sum(x.min(-1, keepdim=True)) + x.logsumexp(0),
    "running": lambda x: x.cumsum(1) + x.detach().cumprod(0) + x.detach().prod(0),
    "moving": lambda x: x.flip(0, 1) + x.roll(3) + x.roll((1, -12), (0, 1)) + x[0, :5].repeat(4, 2),
    "padding": lambda x: functional.pad(
        x.tril(1) - x.triu(2) + torch.eye(4, 10), (2, -3, 0, 1), value=2
    ),
    "scatter": lambda x: x.scatter(0, INDEX, x[:1, :4].exp()) + x.scatter(1, INDEX.T, 2.0),
    "look_up": lambda x: x[INDEX, INDEX.T] + functional.embedding(INDEX, x, 1)[..., :4],
    "gather": lambda x: x.gather(0, INDEX) + x.gather(1, INDEX.T),
    "products": lambda x: functional.linear(x, x, x[:, 0]) @ x + x[:, :1] @ x[:1],
    "batches": lambda x: x.view(2, 2, 10) @ x.view(2, 10, 2),
    "masks": lambda x: x.masked_fill(MASK, -2.0).double() + torch.where(MASK, x, 0),
}


def special_pairs():
    values = torch.tensor(SPECIAL)
    return values.repeat(len(values)), values.repeat_interleave(len(values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementwise_maths_treats_zeros_infinities_and_nans_as_torch_does(dtype):
    a, b = (x.to(dtype) for x in special_pairs())
    program = assert_matches_torch(lambda: [*(f(a) for f in UNARY), *(f(a, b) for f in BINARY)])
    assert not program.left_to_torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_division_with_a_remainder_is_exact(dtype):
    values = torch.tensor([*SPECIAL[:5], *SPECIAL[6:], 0.1, -0.3, 2 * math.pi, 1e12], dtype=dtype)
    a, b = values[:, None], values

    def function():
        return [a % b, a.fmod(b), a // b, a.div(b, rounding_mode="floor"), 7.5 % b, a % 0.7]

    assert not assert_matches_torch(function, rtol=0, atol=0).left_to_torch


def test_float32_functions_are_within_a_few_units_of_the_last_place():
    sizes = torch.cat([torch.linspace(0, 10, 50_001), torch.logspace(-44, 38.5, 50_001)])
    x = torch.cat(
        [sizes, -sizes, torch.linspace(-104, 89, 50_001), torch.arange(999) * math.pi / 2]
    )
    names = ("exp", "expm1", "tanh", "log", "log1p", "atanh", "sin", "cos", "tan", "erf")
    program = compiled(lambda: [getattr(x, name)() for name in names])
    found = dict(zip(names, program()))
    exact = {name: getattr(x.double(), name)().float() for name in names}
    torch.testing.assert_close(found, exact, rtol=3 * 2**-23, atol=3e-45, equal_nan=True)
    assert not program.left_to_torch
    assert max(found[name].abs().max() for name in ("tanh", "sin", "cos", "erf")) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_and_their_gradients_match_everywhere(dtype, monkeypatch):
    # On some processors, oneDNN's gelu of infinity is NaN.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    x = torch.cat([torch.tensor(SPECIAL), torch.linspace(-9, 9, 100)]).to(dtype).requires_grad_()
    activations = [
        *(functional.gelu, functional.silu, functional.mish, functional.selu, functional.relu6),
        functional.logsigmoid,
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda x: functional.elu(x * 1, 0.5, inplace=True),
    ]

    def function():
        values = [activation(x) for activation in activations]
        return values + [torch.autograd.grad(value.sum(), x)[0] for value in values]

    assert not assert_matches_torch(function).left_to_torch


def test_equal_numbers_have_no_spread():
    x = torch.full((3, 100), 0.1)
    spreads = compiled(lambda: [x.std(1), x.var(), x[0, :1].var(correction=0)])()
    assert not any(spread.any() for spread in spreads)


def test_types_are_promoted_and_converted_as_in_torch():
    whole = torch.tensor([-7, -1, 0, 1, 3, 100, 127, 2])
    kinds = [whole.to(t) for t in (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)]
    kinds += [whole / 3, whole.double() / 3, torch.tensor(2.5, dtype=torch.float64)]

    def function():
        pairs = [
            f(a, b) for a in kinds for b in kinds[::2] for f in (torch.add, torch.div, torch.lt)
        ]
        wholes = [
            ~kinds[0],
            ~whole,
            whole % 3,
            whole % -3,
            whole // 3,
            whole // -2,
            whole // -1,
            whole & 6,
            whole.fmod(-3),
            whole.div(-3, rounding_mode="trunc"),
            *(kind << kind.flip(0) for kind in kinds[1:5]),
            *(kind >> kind.flip(0) for kind in kinds[1:5]),
            whole.clone().__ilshift__(2),
            whole**2,
            whole.prod(),
            kinds[0].prod(),
            kinds[0].sum(dtype=torch.bool),
            kinds[0].sum(),
            whole * 0.5,
        ]
        return pairs + wholes + [a.to(b.dtype) for a in kinds for b in kinds] + [kinds[0].any()]

    assert not assert_matches_torch(function).left_to_torch


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_value_and_gradient_match(name):
    x = torch.randn(4, 10, generator=torch.Generator().manual_seed(0)).requires_grad_()

    def function():
        value = DIFFERENTIABLE[name](x)
        return [value, *torch.autograd.grad(value.sin().sum(), x)]

    assert not assert_matches_torch(function, rtol=1e-4, atol=1e-4).left_to_torch


def test_indexing_matches():
    x, rows = torch.arange(120).reshape(4, 5, 6), torch.tensor([[3], [-1], [0]])

    def function():
        apart = [x[rows, :, INDEX], x.index_select(2, INDEX[0])]
        return [x[rows], x[:, rows], x[rows, INDEX], x[:, rows, INDEX], *apart]

    assert not assert_matches_torch(function).left_to_torch


def test_assigning_at_indices_and_masks_matches():
    x, rows = torch.rand(4, 10, 3), torch.tensor([3, -4, 1])

    def function():
        results = [x.clone() for _ in range(5)]
        results[0][rows] = x[0]
        results[1][:, rows, 1] = 2.0
        results[2][rows, :, INDEX[0, :3]] = x[:3, :, 0]
        results[3][MASK] = -1.0
        results[4][:, MASK[0]] = x[0, 0, 0]
        return [*results, x.index_put([INDEX, INDEX], x[0, 0], accumulate=True)]

    assert not assert_matches_torch(function).left_to_torch


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_adding_at_repeated_indices_matches(dim):
    x, index = torch.rand(4, 4, 4).transpose(0, 2), torch.tensor([3, 9, 0, 9, 3, 9, 1])[::2]
    program = assert_matches_torch(lambda: [x.index_add(dim, index, x.sin())])
    assert not program.left_to_torch


def test_ranges_are_constants_that_writing_to_them_does_not_spoil():
    def function():
        return [torch.arange(5).mul_(2), torch.arange(1, 2, 0.25), torch.arange(3, 0, -1) / 2]

    assert not assert_matches_torch(function).left_to_torch


def test_running_sums_and_indexed_writes_match():
    x, places = torch.rand(3, 40, 1, dtype=torch.float64), torch.tensor([2, -1, 2, 0])

    def function():
        written = x[1, :, 0].clone()
        written[places] = x[0, :4, 0]
        sums = [x.cumsum(dim) for dim in (0, -2, 2)] + [MASK.cumsum(1), x.clone().cumsum_(1)]
        return [*sums, written, x[:, 0, 0].index_put([places], written[:4])]

    assert not assert_matches_torch(function, rtol=0, atol=0).left_to_torch


def test_argmax_takes_the_first_nan_or_else_the_first_of_the_best():
    x = torch.tensor([[1, 3, 3, 1], [0, math.nan, 9, math.nan], [-math.inf] * 4])
    assert_matches_torch(lambda: [x.argmax(1), x.argmin(1), x.argmax(0), x.amax(1), x.argmax()])


def test_softmax_of_a_row_with_a_nan_or_infinities_matches():
    x = torch.cartesian_prod(*[torch.tensor([1.0, math.inf, -math.inf, math.nan])] * 2)
    safe = torch.ops.aten._safe_softmax
    assert_matches_torch(lambda: [x.softmax(1), x.log_softmax(1), x.logsumexp(1), safe(x, 1)])


def test_large_operands_in_different_orders_of_memory_match():
    x, y = torch.rand(3, 70, 5, 2), torch.rand(67, 131)
    last = x.contiguous(memory_format=torch.channels_last)

    def function():
        copies = [last.contiguous(), y.T.contiguous(), y[1:, 2:].T.contiguous()]
        return [*copies, x * last, last - x, y[:, :67] + y[:, 64:].T, last[:, 1:].flatten(1)]

    assert not assert_matches_torch(function, rtol=0, atol=0).left_to_torch


def test_long_sum_keeps_its_precision():
    x = torch.full((3_000_000,), 0.1)
    total, columns = compiled(lambda: [x.sum(), x.view(-1, 10).sum(0)])()
    assert [total.item(), *(columns * 10).tolist()] == pytest.approx([300_000] * 11, rel=3e-6)


def test_operations_without_a_kernel_run_in_torch_between_the_others():
    convolution, x = torch.nn.Conv2d(2, 4, 2, groups=2), torch.rand(4, 2, 5, 5)

    def function():
        values, places = convolution(x * 2).relu().flatten(1).cumsum(1).topk(3)
        loss = (values * places).sum() + x.bfloat16().square().float().sum()
        return [loss, *torch.autograd.grad(loss, list(convolution.parameters()))]

    program = assert_matches_torch(function, rtol=1e-4, atol=1e-4)
    assert torch.ops.aten.convolution.default in program.left_to_torch


@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x.take(i),
        lambda x, i: functional.embedding(i, x[:, None]),
        lambda x, i: functional.nll_loss(x[None], i),
        lambda x, i: x.gather(0, i),
        lambda x, i: x.scatter_add(0, i, x),
        lambda x, i: x.index_add(0, i, x[: len(i)]),
        lambda x, i: i % (i - 10**9),
    ],
    ids=["index", "in_torch", "embedding", "class", "gather", "scatter", "index_add", "modulo"],
)
def test_bad_index_or_divisor_stops_the_graph_before_it_writes(use):
    x, index, out = torch.ones(3), torch.tensor([1]), torch.zeros(())
    program = compiled(lambda: [out.add_(use(x, index).sum())])
    index.fill_(10**9)
    with pytest.raises(GraphFault):
        program()
    assert out == 0


def test_lstm_gets_its_workspace_whatever_the_callers_grad_mode():
    lstm, x = torch.nn.LSTM(3, 4), torch.rand(5, 2, 3)

    def function():
        return torch.autograd.grad(lstm(x)[0].sum(), list(lstm.parameters()))

    torch.testing.assert_close(torch.no_grad()(compiled(function))(), list(function()))
