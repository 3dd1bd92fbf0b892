import functools

import pytest
import torch
from hypothesis import settings

from alf_like.runtime import _inductor

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_inductor(monkeypatch):
    """`compile=True` runs the traced graph as it is. Inductor takes many seconds for each."""

    def interpret(trace):
        return torch.no_grad()(functools.partial(trace.graph, *trace.inputs))

    monkeypatch.setattr(_inductor, "compile_trace", interpret)
