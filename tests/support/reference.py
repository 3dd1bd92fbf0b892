"""The cases of tests/reference."""

import json
from pathlib import Path

import pytest
import torch

REFERENCE = Path(__file__).parents[1] / "reference"
precisions = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-10)]
)


def cases(name, dtype):
    def tensors(value):
        if isinstance(value, dict):
            return {key: tensors(inner) for key, inner in value.items()}
        return torch.tensor(value, dtype=dtype)

    for case in json.loads((REFERENCE / f"{name}.json").read_text())["cases"]:
        yield tensors(case["inputs"]), tensors(case["expected"])
