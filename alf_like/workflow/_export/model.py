"""A supervised model as a function from raw inputs to its answers."""

from typing import Any

import optree
import torch
from torch import Tensor, nn

from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.nest import flatten, flatten_with_names, map_structure
from alf_like.core.specs import TensorSpec
from alf_like.data.samples import DataFormat
from alf_like.workflow._export.function import Function, traced


class _Model(nn.Module):
    def __init__(self, algorithm: SupervisedAlgorithm, form: DataFormat, structure: Any) -> None:
        super().__init__()
        self.algorithm, self._form, self._structure = algorithm, form, structure

    def forward(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        inputs = self._structure.unflatten(leaves)
        if self._form.kind != "text":
            inputs = self.algorithm.prepare_inputs(inputs)
        answer = self.algorithm.predict(inputs)
        outputs = [answer.output.float()]
        if self._form.class_names is not None:
            outputs = [answer.classes(), outputs[0].softmax(-1)]
        return (*outputs, *flatten(answer.uncertainty))


def _random(spec: TensorSpec, size: int) -> Tensor:
    shape, dtype = (size, *spec.shape), getattr(torch, spec.dtype)
    if dtype.is_floating_point:
        return torch.rand(shape)
    return torch.randint(256 if dtype == torch.uint8 else 2, shape).to(dtype)


def model_function(algorithm: SupervisedAlgorithm, form: DataFormat) -> Function:
    """A tokenizer is no graph, so a model of texts takes what its `prepare_inputs` gives."""
    is_text = form.kind == "text"

    def inputs(size: int) -> Any:
        if is_text:
            return algorithm.prepare_inputs(["a " * (size + number + 2) for number in range(size)])
        return map_structure(lambda spec: _random(spec, size), form.input_spec)

    leaves, structure = optree.tree_flatten(example := inputs(2))
    model = _Model(algorithm, form, structure)
    if not is_text:  # Transformers take short cuts by values, except while they are exported.
        traced(f"{type(algorithm).__name__}.predict", lambda: list(model(*leaves)))
    names = [
        name.replace("/", ".")
        for name, _ in flatten_with_names(example if is_text else {"input": example})
    ]
    outputs = ["output"] if form.class_names is None else ["class", "probabilities"]
    outputs += ["uncertainty"] * (len(model(*leaves)) > len(outputs))
    about = {} if form.class_names is None else {"class_names": list(form.class_names)}
    return Function(model, names, outputs, lambda n: tuple(flatten(inputs(n))), 1 + is_text, about)
