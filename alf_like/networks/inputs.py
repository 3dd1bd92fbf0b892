"""Turns an observation into vectors: flattened, through convolutions, or through a user's trunk."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from alf_like.core import _rules
from alf_like.core._streams import isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, map_structure
from alf_like.core.specs import TensorSpec, outer_shape
from alf_like.core.time_step import StepType
from alf_like.networks.layers import Activation, Norm, copy_of, normalization

_Layers = Sequence[Sequence[int]]
_TRIAL_SIZE = 3

# By the least length of an image's shorter side. The first is that of Mnih et al. (2015), and the
# last that of MinAtar (Young and Tian, 2019).
_DEFAULT_CONVOLUTIONS: dict[int, _Layers] = {
    36: ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    18: ((16, 4, 2), (32, 3, 2)),
    8: ((16, 3, 1),),
}


def _largest_byte(spec: TensorSpec) -> Tensor | None:
    """What to divide bytes by, unless that is 255. It is saved, since weights are fitted to it."""
    if spec.dtype != "uint8" or _rules.version() < 2:
        return None
    largest = np.clip(spec.maximum, 1, 255)
    # A data transformer may have changed the shape, and left the bounds as they were.
    if largest.min() == largest.max() or largest.shape != spec.shape[-largest.ndim :]:
        largest = largest.max()
    return None if largest.min() == 255 else torch.tensor(largest, dtype=torch.float32)


class FlatInput(nn.Module):
    """A leaf as `[..., size]` floats. Categories are one-hot, and bytes are scaled to [0, 1]."""

    largest_byte: Tensor | None
    categories: Tensor
    elements: Tensor

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self._spec = spec
        self.size = sum(spec.num_categories) if spec.is_discrete else spec.numel
        self.register_buffer("largest_byte", _largest_byte(spec))
        if spec.is_discrete:
            counts = torch.tensor(spec.num_categories)
            categories = torch.cat([torch.arange(count) for count in spec.num_categories])
            self.register_buffer("categories", categories, persistent=False)
            self.register_buffer("elements", torch.repeat_interleave(counts), persistent=False)

    def forward(self, leaf: Tensor) -> Tensor:
        spec = self._spec
        if spec.dtype == "uint8":
            leaf = leaf / (255 if self.largest_byte is None else self.largest_byte)
        if len(spec.shape) != 1:
            leaf = leaf.reshape(*leaf.shape[: leaf.ndim - len(spec.shape)], spec.numel)
        if spec.is_discrete:
            return (leaf.index_select(-1, self.elements) == self.categories).float()
        return leaf.float()


def has_channels_last(shape: Sequence[int]) -> bool:
    """Whether an image is `[..., H, W, C]` rather than `[..., C, H, W]`.

    Two equal neighbours are the sides of a square. Failing that, channels are the fewest.
    """
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return middle != last and (first == middle or last < first)


def image_sides(shape: Sequence[int]) -> Sequence[int]:
    """`(H, W)`, wherever the channels are."""
    return shape[-3:-1] if has_channels_last(shape) else shape[-2:]


class ImageInput(nn.Module):
    """Convolutions over `[..., H, W]` or `[..., H, W, C]`. Leading axes become channels."""

    largest_byte: Tensor | None

    def __init__(
        self, spec: TensorSpec, layers: _Layers, activation: Activation, norm: Norm = None
    ) -> None:
        super().__init__()
        shape = spec.shape
        self._rank = len(shape)
        self.register_buffer("largest_byte", largest := _largest_byte(spec))
        self._scale = 1 / 255 if spec.dtype == "uint8" and largest is None else 1.0
        self._channels_last = has_channels_last(shape)
        height, width = image_sides(shape)
        channels = spec.numel // (height * width)
        self._shape = (channels, height, width)
        self._activation = activation
        self.layers, self.norms = nn.ModuleList(), nn.ModuleList() if norm else None
        for layer in layers:
            if len(layer) not in (3, 4) or 0 in layer[:3]:
                raise ConfigError(
                    "each of conv_layer_params is (filters, kernel_size, stride), all positive, "
                    f"and an optional padding, not {layer}."
                )
            filters, kernel, stride, padding = (*layer, 0)[:4]
            height, width = ((n + 2 * padding - kernel) // stride + 1 for n in (height, width))
            if min(height, width) < 1:
                raise ConfigError(
                    f"conv_layer_params shrink an image of shape {shape} to nothing at {layer}. "
                    "Use smaller kernels or strides."
                )
            self.layers.append(nn.Conv2d(channels, filters, kernel, stride, padding))
            channels = filters
            if norm and self.norms is not None:
                self.norms.append(normalization(norm, (channels, height, width)))
        self.size = channels * height * width

    def forward(self, leaf: Tensor) -> Tensor:
        outer = leaf.shape[: leaf.ndim - self._rank]
        leaf = leaf if self.largest_byte is None else leaf / self.largest_byte
        images = leaf.movedim(-1, -3) if self._channels_last else leaf
        images = images.reshape(-1, *self._shape).float() * self._scale
        for index, layer in enumerate(self.layers):
            images = layer(images)
            images = self._activation(images if self.norms is None else self.norms[index](images))
        return images.reshape(*outer, self.size)


def _has_categories(spec: TensorSpec) -> bool:
    return spec.is_discrete and np.max(spec.maximum) > 1


def _default_input(spec: TensorSpec, norm: Norm) -> FlatInput | ImageInput:
    """A plane without channels may be a table or a stack of vectors, so it has to be large."""
    rank = len(spec.shape)
    side = min(image_sides(spec.shape)) if rank >= 2 and not _has_categories(spec) else 0
    for least, layers in _DEFAULT_CONVOLUTIONS.items():
        if side >= least and (rank >= 3 or least == max(_DEFAULT_CONVOLUTIONS)):
            return ImageInput(spec, layers, torch.relu, norm)
    return FlatInput(spec)


def input_modules(
    specs: Sequence[TensorSpec], layers: _Layers | None, activation: Activation, norm: Norm = None
) -> list[FlatInput | ImageInput]:
    """A module for each leaf. `layers` is the `conv_layer_params` of `EncodingNetwork`."""
    if layers is None:
        return [_default_input(spec, norm) for spec in specs]
    image_rank = min(3, max(len(spec.shape) for spec in specs))
    if layers and image_rank < 2:
        raise ConfigError("conv_layer_params is set, but no observation is an image. Unset it.")
    return [
        ImageInput(spec, layers, activation, norm)
        if layers and len(spec.shape) >= image_rank
        else FlatInput(spec)
        for spec in specs
    ]


class _TrunkInput(nn.Module):
    """One leaf as a trunk gets it, which `spec` describes."""

    largest_byte: Tensor | None

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self._given = self.spec = spec
        self.register_buffer("largest_byte", _largest_byte(spec))
        is_image = len(spec.shape) >= 3 and not _has_categories(spec)
        self._channels_last = is_image and has_channels_last(spec.shape)
        bounds = (0.0, 1.0) if spec.dtype == "uint8" else ()
        if is_image:
            height, width = image_sides(spec.shape)
            shape = (spec.numel // (height * width), height, width)
            self.spec = TensorSpec(shape, "float32", *bounds)
        elif spec.dtype != "float32" and not spec.is_discrete:
            self.spec = TensorSpec(spec.shape, "float32", *bounds)
        self._dtype = getattr(torch, self.spec.dtype)

    def forward(self, leaf: Tensor, outer: Sequence[int]) -> Tensor:
        if self._given.dtype == "uint8":
            leaf = leaf / (255 if self.largest_byte is None else self.largest_byte)
        leaf = leaf.movedim(-1, -3) if self._channels_last else leaf
        return leaf.reshape(*outer, *self.spec.shape).to(self._dtype).contiguous()


class Trunk(nn.Module):
    """A user's `module`, which maps a whole observation to `[..., size]`.

    The module gets the observation's nest with one batch axis. Bytes are scaled to [0, 1], discrete
    values stay integers, and all else is float32. A leaf with three axes or more is an image, and
    comes as `[N, C, H, W]`. A module that has `initial_state` is called as a network instead: with
    the batch axes as they are, its state and the step types.

    Args:
        ctor: Builds the module, as `build_module` describes, for the spec of what it will get.
        parameter: What errors call `ctor`.
    """

    def __init__(self, input_spec: Nest, ctor: Callable[..., nn.Module], parameter: str) -> None:
        super().__init__()
        self._input_spec = input_spec
        leaves, structure = optree.tree_flatten(input_spec)
        self.inputs = nn.ModuleList(inputs := list(map(_TrunkInput, leaves)))
        spec = structure.unflatten([each.spec for each in inputs])
        self.module: Any = build_module(ctor, spec, parameter)
        self._is_network = hasattr(self.module, "initial_state")
        self.size = _num_features(self.module, spec, parameter)

    def initial_state(self, batch_size: int) -> Nest:
        return self.module.initial_state(batch_size) if self._is_network else ()

    def forward(
        self, observation: Nest, state: Nest = (), step_type: Tensor | None = None
    ) -> tuple[Tensor, Nest]:
        outer = outer_shape(observation, self._input_spec)
        leaves, structure = optree.tree_flatten(observation)
        axes = outer if self._is_network else (-1,)
        inputs = structure.unflatten([read(leaf, axes) for read, leaf in zip(self.inputs, leaves)])
        if self._is_network:
            return self.module(inputs, state, step_type)
        return self.module(inputs).reshape(*outer, self.size), state


def build_module(ctor: Any, input_spec: Nest, parameter: str, **known: Any) -> nn.Module:
    """A user's trunk or model, whose lazy layers have their shapes. Errors call `ctor` `parameter`.

    `ctor` gets those of `input_spec` and `known` that it has parameters for. A first parameter
    that is then still without a value gets the spec, whatever its name.
    """
    if isinstance(ctor, nn.Module):
        raise _error(
            parameter,
            f"must build an nn.Module when it is called, but it is a built {type(ctor).__name__}. "
            "Give the class, or a function such as `lambda spec: nn.Sequential(...)`. In gin, "
            "write @Name without parentheses.",
        )
    try:
        module = _called(ctor, input_spec, known | {"input_spec": input_spec})
    except TypeError as error:
        raise _error(
            parameter,
            f"must take the input's spec, or nothing, but calling it raises TypeError: {error}. "
            "Write it as in `lambda spec: MyModule(spec.shape[0])`.",
        ) from error
    if not isinstance(module, nn.Module):
        raise _error(
            parameter,
            "must build an nn.Module, as `lambda spec: nn.Sequential(...)` does, but it returns "
            f"{module!r:.60}.",
        )
    is_lazy = any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))
    if is_lazy and input_spec is not None:
        _try(module, input_spec, parameter)  # Lazy layers draw their weights in the first call.
    return module


def _called(ctor: Any, spec: Nest, known: dict[str, Any]) -> Any:
    parameters = inspect.signature(ctor).parameters
    given = {name: value for name, value in known.items() if name in parameters}
    first = next(iter(parameters.values()), None)
    try:
        return ctor(**given)  # Only a call shows whether gin gives the first parameter a value.
    except (TypeError, ConfigError) as error:
        if first is None or first.name in given or first.default is not first.empty:
            raise
        if first.kind is not first.VAR_POSITIONAL and first.name not in str(error):
            raise
    return ctor(spec, **given)


def _error(parameter: str, problem: str) -> ConfigError:
    return ConfigError(f"{parameter} {problem}", parameter)


def _num_features(module: nn.Module, spec: Nest, parameter: str) -> int:
    with isolated_streams():
        output, name = _try(module, spec, parameter, on_a_copy=True), type(module).__name__
    if not isinstance(output, Tensor):
        raise _error(
            parameter,
            f"builds a {name} that returns a {type(output).__name__}. It must return one tensor "
            "[N, features]. For a memory, set lstm_hidden_size, or derive from "
            "alf_like.networks.Network.",
        )
    if output.ndim != 2 or len(output) != _TRIAL_SIZE or not output.is_floating_point():
        raise _error(
            parameter,
            f"builds a {name} that returns {output.dtype} {list(output.shape)} for "
            f"{_TRIAL_SIZE} inputs. It must return floats [{_TRIAL_SIZE}, features]"
            + (". End it with nn.Flatten()." if output.ndim > 2 else "."),
        )
    return output.shape[1]


@torch.no_grad()
def _try(module: Any, spec: Nest, parameter: str, on_a_copy: bool = False) -> Any:
    """Its output for zeros, in evaluation mode."""
    zeros = map_structure(lambda s: s.zeros(_TRIAL_SIZE), spec)
    modes = {part: part.training for part in module.modules()}
    try:
        module = copy_of(module) if on_a_copy else module
        module.eval()
        if not hasattr(module, "initial_state"):
            return module(zeros)
        first = torch.full((_TRIAL_SIZE,), StepType.FIRST)
        output, _ = module(zeros, module.initial_state(_TRIAL_SIZE), first)
        return output
    except Exception as error:
        given = map_structure(lambda s: f"{s.dtype} {['N', *s.shape]}".replace("'", ""), spec)
        raise _error(
            parameter,
            f"builds a {type(module).__name__} that fails on its input, {given}, with "
            f"{type(error).__name__}: {str(error).rstrip('.')}. Size its layers by the spec that "
            "it is given. docs/extending/network.md says what a trunk receives.",
        ) from error
    finally:
        for part, mode in modes.items():
            part.training = mode
