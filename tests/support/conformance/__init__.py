"""Ordinary PyTorch, trained in a plain loop, eagerly here and compiled here.

`python -m conformance [NAME ...]`, with `tests/support` on the path, prints how each case ends.
"""

from conformance import layers, sampling, transformers_models, transforms, tricks  # noqa: F401
from conformance.harness import CASES, check  # noqa: F401
