"""Torch's elementwise operations as C++ expressions."""

import re
import string
from typing import Any

import torch

from alf_like._capture.cpu.statements import C_TYPES, Map, Unsupported, cast, literal
from alf_like._capture.trace import View

# The names in braces are those of torch's schemas. Each is converted to T, the type of the maths.
_ARITHMETIC = {
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "abs": "absolute({self})",
    "sign": "({self} > 0) - ({self} < 0)",
    "sgn": "({self} > 0) - ({self} < 0)",
    "maximum": "maximum({self}, {other})",
    "minimum": "minimum({self}, {other})",
    "clamp_min": "maximum({self}, {min})",
    "clamp_max": "minimum({self}, {max})",
    "clamp": "minimum(maximum({self}, {min}), {max})",
    "hardtanh": "minimum(maximum({self}, {min_val}), {max_val})",
    "hardtanh_backward": "choose(({self} > {min_val}) & ({self} < {max_val}), {grad_output}, T(0))",
    "relu": "choose({self} < 0, T(0), {self})",
    "threshold_backward": "choose({self} <= {threshold}, T(0), {grad_output})",
    "where": "choose({condition}, {self}, {other})",
    "masked_fill": "choose({mask}, {value}, {self})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "copy": "{src}",
    "clone": "{self}",
    "_to_copy": "{self}",
    "fill": "{value}",
    "scalar_tensor": "{s}",
    **dict.fromkeys(("full", "full_like", "new_full"), "{fill_value}"),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), "0"),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), "1"),
}
_SIGMOID = "(1 / (1 + exp_(-{self})))"
_TANH_OF_SOFTPLUS = "tanh_(log1p_(exp_({self})))"
_REAL = {
    "remainder": "modulo({self}, {other})",
    "fmod": "fmod_({self}, {other})",
    "floor_divide": "quotient({self}, {other})",
    "trunc_divide": "trunc_({self} / {other})",
    **{name: f"{name}_({{self}}, {{other}})" for name in ("atan2", "hypot", "copysign")},
    "frac": "{self} - trunc_({self})",
    "xlogy": "choose(({self} == 0) & ({other} == {other}), T(0), {self} * log_({other}))",
    "logaddexp": "maximum({self}, {other}) + "
    "log1p_(exp_(choose({self} == {other}, T(0), -absolute({self} - {other}))))",
    "nan_to_num": "choose({self} != {self}, {nan}, "
    "choose(absolute({self}) == T(INF), choose({self} > 0, {posinf}, {neginf}), {self}))",
    "div": "{self} / {other}",
    "reciprocal": "1 / {self}",
    "rsqrt": "1 / sqrt_({self})",
    "pow": "pow_({self}, {exponent})",
    "round": "rint_({self})",
    "lerp": "lerp({self}, {end}, {weight})",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "sigmoid": _SIGMOID,
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "silu": "{self} / (1 + exp_(-{self}))",
    "silu_backward": f"{{grad_output}} * {_SIGMOID} * (1 + {{self}} * (1 - {_SIGMOID}))",
    "mish": f"{{self}} * {_TANH_OF_SOFTPLUS}",
    "mish_backward": f"{{grad_output}} * ({_TANH_OF_SOFTPLUS} + "
    f"{{self}} * {_SIGMOID} * (1 - {_TANH_OF_SOFTPLUS} * {_TANH_OF_SOFTPLUS}))",
    "gelu": "gelu({self})",
    "gelu_backward": "{grad_output} * gelu_slope({self})",
    "tanh_gelu": "tanh_gelu({self})",
    "tanh_gelu_backward": "{grad_output} * tanh_gelu_slope({self})",
    "elu": "{scale} * choose({self} > 0, {self}, {alpha} * expm1_({self} * {input_scale}))",
    "elu_backward": "{grad_output} * choose({self_or_result} > 0, {scale}, {input_scale} * "
    "({is_result} ? {self_or_result} + {alpha} * {scale} : "
    "{alpha} * {scale} * exp_({self_or_result} * {input_scale})))",
    "leaky_relu": "choose({self} > 0, {self}, {self} * {negative_slope})",
    "leaky_relu_backward": "{grad_output} * choose({self} > 0, T(1), {negative_slope})",
    "softplus": "choose({self} * {beta} > {threshold}, {self}, "
    "log1p_(exp_({self} * {beta})) / {beta})",
    "softplus_backward": "{grad_output} / "
    "choose({self} * {beta} > {threshold}, T(1), 1 + exp_(-{self} * {beta}))",
} | {
    name: f"{name}_({{self}})"
    for name in (
        *("sqrt", "exp", "expm1", "log", "log1p", "tanh", "atanh", "sin", "cos", "erf"),
        *("tan", "asin", "acos", "atan", "sinh", "cosh", "log2", "log10", "exp2", "lgamma"),
        *("floor", "ceil", "trunc"),
    )
}
_WHOLE = {
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
    "bitwise_not": "~{self}",
    "floor_divide": "quotient({self}, {other}, fault)",
    "remainder": "modulo({self}, {other}, fault)",
    "trunc_divide": "quotient({self} - leftover({self}, {other}, fault), {other}, fault)",
    "fmod": "leftover({self}, {other}, fault)",
    **dict.fromkeys(
        ("bitwise_left_shift", "__lshift_", "__ilshift_"), "shift_left({self}, {other})"
    ),
    **dict.fromkeys(
        ("bitwise_right_shift", "__rshift_", "__irshift_"), "shift_right({self}, {other})"
    ),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{self}"),
}
# These compute in the type of their operands, and not of their result.
_TESTS = {
    name: f"{{self}} {sign} {{other}}"
    for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
} | {"isnan": "{self} != {self}", "isinf": "absolute(float64({self})) == INF"}
_LOGICAL = {
    "logical_and": "{self} & {other}",
    "logical_or": "{self} | {other}",
    "logical_xor": "{self} ^ {other}",
    "logical_not": "!{self}",
}
_POWERS = {
    0.5: "sqrt_({self})",
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    -1: "1 / {self}",
}
# These go to the C library number by number. On more numbers, torch's vector forms are faster.
_ALWAYS_IN_LIBRARY = "(pow|asin|acos|atan|atan2|hypot|sinh|cosh|log2|log10|exp2|lgamma)_"
_IN_LIBRARY_FOR_FLOAT64 = "(expm1|log|log1p|atanh|sin|cos|tan|erf)_|gelu|gelu_slope"
_LIBRARY_CALLS = {
    torch.float32: re.compile(rf"\b{_ALWAYS_IN_LIBRARY}\("),
    torch.float64: re.compile(rf"\b({_ALWAYS_IN_LIBRARY}|{_IN_LIBRARY_FOR_FLOAT64})\("),
}
_MOST_LIBRARY_CALLS = 2048
_FLAGS = ("condition", "mask")
NAMES = {*_ARITHMETIC, *_REAL, *_WHOLE, *_TESTS, *_LOGICAL}


def elementwise(out: View, template: str, dtype: torch.dtype | None = None, **given: Any) -> Map:
    """`out = template`, whose names are views that broadcast to `out`, or numbers."""
    dtype = dtype or out.dtype
    inputs: list[View] = []
    texts = {}
    for name in dict.fromkeys(part[1] for part in string.Formatter().parse(template) if part[1]):
        value, wanted = given[name], torch.bool if name in _FLAGS else dtype
        if isinstance(value, View):
            texts[name] = cast(f"{{{len(inputs)}}}", value.dtype, wanted)
            inputs.append(value.expand(out.shape))
        else:
            texts[name] = literal(value, wanted)
    text = template.replace("T(", f"{C_TYPES[dtype]}(").format(**texts)
    text = f"({text}) != 0" if out.dtype == torch.bool else text
    return Map(out, text, tuple(inputs))


def copy(out: View, source: View) -> Map:
    return elementwise(out, "{source}", source=source)


def lower(name: str, given: dict[str, Any], out: View) -> Map:
    if given.get("decimals"):
        raise Unsupported
    if name in _TESTS:
        operands = (given["self"], given.get("other", given["self"]))
        return elementwise(out, _TESTS[name], torch.result_type(*map(_example, operands)), **given)
    if name in _LOGICAL:
        return elementwise(out, _LOGICAL[name], torch.bool, **given)
    template = _template(name, given, out.dtype)
    library_call = _LIBRARY_CALLS.get(out.dtype)
    if out.numel > _MOST_LIBRARY_CALLS and library_call and library_call.search(template):
        raise Unsupported
    if name == "nan_to_num":
        limits = torch.finfo(out.dtype)
        defaults = {"nan": 0.0, "posinf": limits.max, "neginf": limits.min}
        given = defaults | {key: value for key, value in given.items() if value is not None}
    # In place, torch computes in the wider type of the two and converts afterwards.
    other = given.get("other")
    if isinstance(other, View) and "self" in given:
        common = torch.result_type(_example(given["self"]), _example(other))
        if torch.promote_types(common, out.dtype) != out.dtype:
            raise Unsupported
    return elementwise(out, template, **given)


def _template(name: str, given: dict[str, Any], dtype: torch.dtype) -> str:
    if name == "clamp" and None in (given["min"], given["max"]):
        name = "clamp_max" if given["min"] is None else "clamp_min"
    if given.get("rounding_mode"):
        name = f"{given['rounding_mode']}_divide"
    if given.get("approximate") == "tanh":
        name = f"tanh_{name}"
    if name == "bitwise_not" and dtype == torch.bool:
        return "!{self}"
    if name == "pow" and given["exponent"] in (_POWERS if dtype.is_floating_point else (1, 2, 3)):
        return _POWERS[given["exponent"]]
    template = _ARITHMETIC.get(name) or (_REAL if dtype.is_floating_point else _WHOLE).get(name)
    if template is None:
        raise Unsupported
    return template


def _example(value: Any) -> Any:
    """Something that takes part in type promotion as `value` does."""
    if isinstance(value, View):
        return torch.empty((1,) * min(value.ndim, 1), dtype=value.dtype)
    return value
