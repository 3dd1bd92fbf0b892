"""`enable_amp`."""

import pytest
import runs
import torch
from suite import ALGORITHMS, on_classic_control, on_toy

import alf_like
from alf_like._runtime.precision import mixed_precision
from alf_like.networks import QNetwork

SEEN = set()


@alf_like.configurable
class WatchedQNetwork(QNetwork):
    def forward(self, *inputs):
        q, state = super().forward(*inputs)
        SEEN.add((torch.is_grad_enabled(), self.encoder(*inputs)[0].dtype, q.dtype))
        return q, state


def test_hidden_layers_train_in_bfloat16_while_outputs_and_weights_stay_float32():
    text = on_classic_control("dqn") + "DqnAlgorithm.q_network_cls = @WatchedQNetwork"
    runs.train("run", text, num_iterations=2, enable_amp=True)
    assert [kinds for trains, *kinds in SEEN if trains] == [[torch.bfloat16, torch.float32]]
    assert (False, torch.float32, torch.float32) in SEEN  # Acting.
    assert {p.dtype for p in alf_like.load_policy("run").algorithm.parameters()} == {torch.float32}


@pytest.mark.parametrize("name", runs.slow_unless(ALGORITHMS, {"ppo", "rainbow"}.__contains__))
@pytest.mark.quick_cases(1)
def test_known_answer_holds_in_bfloat16(name):
    entry = ALGORITHMS[name]
    text = on_toy(name, "Cue", delay=1) + f"{entry.gamma} = 0.5"
    settings = {"evaluate": True, "eval_interval": 10_000, "enable_amp": True, "compile": True}
    run = runs.train("run", text, num_iterations=entry.iterations_to_learn, **settings)
    assert run.eval["Metrics/SuccessRate"] == 1
    assert run.eval["Metrics/InitialValue"] == pytest.approx(0.5, abs=0.12)


def test_torchs_own_lstm_runs_in_bfloat16_on_any_processor():
    with mixed_precision(torch.device("cpu"), True):
        assert torch.nn.LSTM(3, 4)(torch.ones(5, 2, 3))[0].isfinite().all()
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_recurrent_run_in_bfloat16_resumes_exactly(compiles):
    text = (
        on_classic_control("ppo") + "ActorDistributionNetwork.lstm_hidden_size = 4\nAdam.lr = 1e-3"
    )
    text = "\n".join(line for line in text.splitlines() if "lr/" not in line)
    for root, budget in (("straight", 4), ("run", 2), ("run", 4)):
        runs.train(root, text, num_iterations=budget, enable_amp=True, compile=compiles)
    assert runs.status("run")["weights_sha256"] == runs.status("straight")["weights_sha256"]
