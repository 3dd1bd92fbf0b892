"""The GPU path, as far as a CPU can show it. Tests marked `gpu` repeat them on a real one."""

import contextlib
import types
from unittest import mock

import pytest
import runs
import torch
from pretend_gpu import GPU, pretend_gpu
from suite import ALGORITHMS, SUPERVISED, train_with_hook, with_memory_and_transformers
from torch import distributed, nn
from toy_supervised import NUMBERED

import alf_like
from alf_like import AlgStep, ConfigError, LossInfo, TrainingError
from alf_like._capture import cuda
from alf_like._capture.tracer import trace
from alf_like._distributed import group
from alf_like.algorithms.regularizers import VirtualAdversarialLoss
from alf_like.optimizers import SGD

ON_GPU = {"device": "'cuda'", "deterministic": True}
both_paths = pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    with pretend_gpu() if request.param == "pretended" else contextlib.nullcontext():
        yield


def test_pretended_gpu_refuses_what_a_real_one_does(gpu):
    there, here = torch.ones(2, device="cuda"), torch.ones(2)
    assert (there * here[0]).device == GPU and there.cpu().is_cpu
    for mixing in (lambda: there + here, lambda: torch.stack([there[0], here[0]]), there.numpy):
        with pytest.raises((RuntimeError, TypeError), match=r"cuda:0|CUDA|device"):
            mixing()


@pytest.mark.parametrize("name", runs.slow_unless(ALGORITHMS, lambda n: n in ("ppo", "rainbow")))
def test_algorithm_keeps_its_tensors_on_one_device(name):
    with pretend_gpu():
        text = with_memory_and_transformers(name)
        for budget in (2, 3):
            run = runs.train("run", text, num_iterations=budget, evaluate=True, **ON_GPU)
    assert run.iteration == 3 and runs.status("run")["exact_resume"]


@pytest.mark.parametrize("name", runs.slow_unless(SUPERVISED, lambda name: False))
def test_supervised_algorithm_keeps_its_tensors_on_one_device(name):
    text = f"{SUPERVISED[name]}TrainerConfig.data_ctor = @digits\nsplit_data.max_samples = 300"
    with pretend_gpu():
        assert runs.train("run", text, num_iterations=1, evaluate=True, **ON_GPU).eval


@alf_like.configurable
class Remembering(alf_like.OffPolicyAlgorithm):
    """It makes its state on the CPU, logs a plain number, and declares a tensor."""

    def __init__(self, observation_spec, action_spec, poison_at=-1):
        super().__init__(observation_spec, action_spec)
        self.weight, self.count = nn.Parameter(torch.ones(1)), nn.Buffer(torch.zeros(()))
        self.last, self.poison_at = None, poison_at
        self.declare_state("last")
        self.add_optimizer(SGD(0.1))

    def initial_state(self, batch_size):
        return torch.zeros(batch_size)

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros_like(time_step.prev_action), state + 1)

    def train_step(self, batch):
        poison = torch.where(self.count.add_(1) == self.poison_at, torch.nan, 0)
        loss = self.weight * (1 + 0 * (batch.state + batch.reward) + poison)
        return LossInfo(loss, extra={"beta": 0.5, "ones": torch.ones(loss.shape)})

    def after_train_iter(self, experience, rollout_info):
        self.last = experience.reward if self.last is None else self.last + experience.reward


REMEMBERING = """TrainerConfig.algorithm_ctor = @Remembering
    create_environment.env_name = 'CartPole-v1'
    TrainerConfig.unroll_length = 3
    TrainerConfig.use_rollout_state = False
    TrainerConfig.summary_interval = 1
"""


@both_paths
def test_plain_extras_initial_states_and_declared_tensors_work_across_a_resume(gpu, compiles):
    for budget in (2, 4):
        runs.train("run", REMEMBERING, num_iterations=budget, compile=compiles, **ON_GPU)
    assert [float(v) for _, v in runs.events("run/train")["values/beta"]] == [0.5] * 4
    assert alf_like.load_policy("run").algorithm.last.is_cpu


def test_two_runs_of_one_seed_in_a_process_get_one_stream_on_the_gpu(gpu):
    states = []
    actions = {"start": lambda trainer: states.append(torch.cuda.get_rng_state())}
    for root in ("first", "second"):
        train_with_hook(root, REMEMBERING, actions, num_iterations=1, **ON_GPU)
    assert torch.equal(*states)


def test_resume_on_a_gpu_is_exact_only_with_deterministic_kernels(gpu):
    for budget in (1, 2):
        runs.train("run", REMEMBERING, num_iterations=budget, device="'cuda'")
    assert "deterministic" in runs.status("run")["inexact_resumes"][0]["reasons"][0]


def test_gpu_that_torch_cannot_use_is_named():
    cause = RuntimeError("CUDA error: no kernel image is available for execution\nMore.")
    with pretend_gpu() as machine, pytest.raises(ConfigError, match=r"no kernel image.*driver"):
        machine.start = mock.Mock(side_effect=cause)
        runs.train("run", REMEMBERING, num_iterations=1, **ON_GPU)


@pytest.mark.parametrize("kind", ["supervised", "replay"])
def test_run_of_updates_does_not_wait_for_the_gpu(kind, monkeypatch):
    with pretend_gpu() as machine:
        machine.may_wait_in_graphs = False
        text = NUMBERED if kind == "supervised" else REMEMBERING
        if kind == "replay":  # Acting has to wait for its action, so it runs eagerly here.
            text += "TrainerConfig.num_updates_per_train_iter = 4\n"
            text += "TrainerConfig.unroll_with_grad = True"
        assert runs.train("run", text, num_iterations=2, compile=True, **ON_GPU).compiled


def test_update_that_is_not_finite_stops_the_run_though_it_was_not_waited_for(gpu):
    text = f"{REMEMBERING}Remembering.poison_at = 6\nTrainerConfig.num_updates_per_train_iter = 4"
    found = {}
    actions = {"start": lambda trainer: found.update(weight=trainer.algorithm.weight)}
    with pytest.raises(TrainingError, match="not finite, at update 6"):
        train_with_hook("run", text, actions, num_iterations=3, compile=True, **ON_GPU)
    assert found["weight"].item() == pytest.approx(0.5)
    assert runs.status("run")["state"] == "failed"


def test_search_for_the_adversarial_direction_convolves_in_float32_also_in_a_graph():
    model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Flatten())
    found = trace(lambda: [VirtualAdversarialLoss()(model, torch.ones(2, 1, 3))])
    calls = [call for call in found.calls if call.precision]
    assert [call.precision for call in calls] == ["ieee", "ieee", "ieee", "tf32"]
    noting = lambda *_: [torch.backends.cudnn.conv.fp32_precision]  # noqa: E731
    assert type(calls[0])(noting, (), {}, (), precision="ieee").make((), {}) == ["ieee"]


def test_graphs_are_warmed_up_and_captured_on_one_stream_and_share_a_pool(monkeypatch):
    events, streams = [], []

    class Graph:
        def pool(self):
            return self.own

        def replay(self):
            pass

    @contextlib.contextmanager
    def capture(graph, pool, stream, mode):
        graph.own = pool or object()
        events.append(("capture", graph.own))
        yield

    @contextlib.contextmanager
    def on_stream(stream):
        streams.append(stream)
        yield

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "stream": on_stream}
    stand_ins |= {"Stream": lambda _: object(), "synchronize": id, "device": contextlib.nullcontext}
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(cuda, "_is_on_gpu", lambda call: True)
    capturer = cuda._Capturer(GPU)
    monkeypatch.setattr(cuda, "_capturer", lambda device: capturer)
    interpreter, total = cuda.interpreter, torch.zeros(3)

    def noting(calls, homes):
        names = [call.operation.overloadpacket.__name__ for call in calls]
        run = interpreter(calls, homes)
        return lambda: events.append(names) or (len(events) % 3 == 1 and run())

    monkeypatch.setattr(cuda, "interpreter", noting)
    found = trace(lambda: [total.exp(), total.add_(1)][:0])
    kept = [cuda.Replayed(found) for _ in range(2)]
    pool = events[1][1]
    assert events == [["add_"], ("capture", pool), ["add_"]] * len(kept)
    assert len(streams) == 4 and len(set(streams)) == 1 and not total.any()


@pytest.mark.parametrize("peer", ["dead", "failed", "silent"])
def test_sum_on_a_gpu_that_never_ends_names_the_rank(peer, monkeypatch):
    """As under NCCL, the work never completes, and waiting for it returns at once."""
    monkeypatch.setattr(group, "_ROLL_CALL_SECONDS", 0.1)
    store = distributed.HashStore()
    fate = {1: "was killed by SIGKILL"}.get if peer == "dead" else lambda rank: None
    seconds = 0.3 if peer == "silent" else 60
    own, other = (group._Group(store, group.Seat(n, 2, "", fate), n, seconds) for n in range(2))
    work = types.SimpleNamespace(is_completed=lambda: False, wait=lambda: True)
    own._group, own._hosts = types.SimpleNamespace(allreduce=lambda _: work), ["a", "b"]
    if peer == "failed":
        other._note_failure(RuntimeError("out of memory"))
    cause = {"dead": "was killed", "failed": "out of memory", "silent": "did not answer"}[peer]
    with pretend_gpu(), pytest.raises(TrainingError, match=rf"rank 1 \(on b\).*{cause}"):
        own.sum_(torch.ones(2, device="cuda"))
