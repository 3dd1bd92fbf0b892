"""Users' own PyTorch gives a plain loop's weights, eagerly and compiled, or a clear refusal."""

import pytest
import runs
from conformance import CASES, check


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", runs.slow_unless(CASES, lambda name: CASES[name].is_quick))
def test_case_ends_as_in_a_plain_loop(name):
    check(CASES[name], ".")


# On first use, each makes torch or transformers import or set up something.
FIRST_TRACES = ["attention_with_padding", "ensemble_with_vmap", "forward_mode_penalty"]
FIRST_TRACES += ["activation_checkpointing", "variational_autoencoder", "llama"]


@pytest.mark.parametrize("name", runs.slow_unless(FIRST_TRACES, lambda n: n == FIRST_TRACES[0]))
def test_first_trace_of_a_process_compiles(name):
    result = runs.python("-m", "conformance", name)
    assert f"{name}: compiled" in result.stdout, result.stderr
