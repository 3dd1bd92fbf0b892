"""Arguments after a name, and names that are imported."""

import functools
from pathlib import Path

import gymnasium
import pytest
import runs
import torch
from hypothesis import given
from hypothesis import strategies as st

import alf_like
from alf_like import ConfigError
from alf_like._config import gin_session
from alf_like._config.reader import parse_configuration
from alf_like._config.statements import Binding, Macro, Reference

SHORT = {"num_iterations": 2, "unroll_length": 4}
PPO = "TrainerConfig.algorithm_ctor = @PPOAlgorithm\ncreate_environment.env_name = 'CartPole-v1'\n"


@alf_like.configurable
def receive(value=None, part_ctor=None):
    return part_ctor or value


def received(text):
    with gin_session.activated(parse_configuration(text, "my.gin", ())):
        return receive()


names = st.sampled_from(["Adam", "a/b.C", "torch.nn.GELU"])
values = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | st.builds(Macro, st.just("M")),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(Reference, names, st.just(False))
        | st.builds(
            lambda name, args, kwargs: Reference(
                name, True, (*(("", a) for a in args), *kwargs.items())
            ),
            names,
            st.lists(inner, max_size=2),
            st.dictionaries(st.sampled_from(["lr", "betas", "name"]), inner),
        )
    ),
)


@given(values)
def test_what_is_written_is_read_back(value):
    (binding,) = parse_configuration(str(Binding("", "f", "x", value)), "", ()).bindings
    assert binding.value == value


def test_arguments_may_be_macros_references_and_spread_over_lines():
    optimizer = received("""RATE = 0.5
Adam.eps = 0.25
receive.value = @Adam(
    @LinearScheduler('percent', [(0, %RATE), (1, 0)]),  # The rate.
    betas=(0.5, 0.75),
)""")
    assert (optimizer.betas, optimizer.eps) == ((0.5, 0.75), 0.25)
    assert sorted(optimizer.lr.source.extremes()) == [0, 0.5]


def test_any_importable_name_is_that_very_object():
    assert received("receive.value = @torch.optim.Adam") is torch.optim.Adam
    assert received("receive.value = @torch.nn.LeakyReLU(0.25)")(torch.tensor(-4.0)) == -1
    assert received("receive.value = @fractions.Fraction(1, 4)") == 0.25
    assert type(received("receive.value = @Adam()")) is alf_like.optimizers.Adam


def test_an_imported_name_takes_bindings_only_where_gin_passes_it():
    layer = received("receive.value = @torch.nn.Softplus()\ntorch.nn.Softplus.beta = 3")
    assert type(layer) is torch.nn.Softplus and layer.beta == 3
    assert torch.nn.Softplus().beta == 1


@pytest.mark.parametrize(
    "line",
    [
        "receive.value = @gymnasium.wrappers.TimeLimit(max_episode_steps=3)",
        "receive.value = @functools.partial(@gymnasium.wrappers.TimeLimit, max_episode_steps=3)",
        "receive.part_ctor = @PPOLoss(gamma=0.5)",
    ],
)
def test_a_call_that_is_not_due_yet_becomes_a_partial(line):
    assert isinstance(partial := received(line), functools.partial)
    assert partial.func in (gymnasium.wrappers.TimeLimit, alf_like.algorithms.PPOLoss)
    assert partial.keywords in ({"max_episode_steps": 3}, {"gamma": 0.5})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("@Adam(lrr=1)", "Adam has no parameter 'lrr' to set. Did you mean 'lr'"),
        ("@Adam(lr='fast')", "Adam.lr must be a number"),
        ("@Adam(lr=1, lr=2)", "`lr` is given twice"),
        ("@Adam(lr=1, 2)", "without a name follows"),
        ("@Adam(lr=RATE)", "syntax error"),
        ("@Adam(lr=%RATE)", "%RATE is not defined"),
        ("@Adam(lr=1", "never closed"),
        ("@A(x=" * 40, "nested too deeply"),
        ("@torch.nn.GELLU", "torch.nn has no 'GELLU'. Did you mean 'GELU'"),
        ("@nowhere.Thing", "no module 'nowhere'"),
        ("@math.pi", "no class or function"),
    ],
)
def test_a_mistake_is_refused_with_its_line(value, message):
    with pytest.raises(ConfigError, match=f"my.gin:1: .*{message}"):
        received(f"receive.value = {value}")


def test_the_three_spellings_train_the_same_weights():
    spellings = [
        "Adam.lr = 0.01\nValueNetwork.fc_layer_params = (7,)",
        "PPOAlgorithm.optimizer = @Adam(lr=0.01)\n"
        "PPOAlgorithm.value_network_ctor = @ValueNetwork(fc_layer_params=(7,))",
        "TrainerConfig.algorithm_ctor = @PPOAlgorithm(optimizer=@Adam(0.01), "
        "value_network_ctor=@ValueNetwork(fc_layer_params=(7,)))",
        "",
    ]
    *same, default = (
        runs.train(f"run{n}", PPO + text, **SHORT).weights_sha256
        for n, text in enumerate(spellings)
    )
    assert len(set(same)) == 1 and default not in same


def test_undecorated_classes_of_a_module_train_and_load():
    Path("plain_parts.py").write_text(
        "import alf_like\n"
        "class Mine(alf_like.algorithms.PPOAlgorithm):\n"
        "    def __init__(self, observation_spec, action_spec, mark=0):\n"
        "        super().__init__(observation_spec, action_spec)\n"
        "        self.mark = mark\n"
    )
    text = """TrainerConfig.algorithm_ctor = @plain_parts.Mine
plain_parts.Mine.mark = 7
create_environment.gym_env_wrappers = [@gymnasium.wrappers.TimeLimit(max_episode_steps=1)]"""
    assert runs.train("run", PPO + text, **SHORT).episodes == 32
    assert alf_like.load_policy("run").algorithm.mark == 7


@alf_like.configurable
class Heir(alf_like.algorithms.DqnAlgorithm):
    pass


def test_configured_gin_rebuilds_a_class_that_inherits_its_constructor():
    text = "TrainerConfig.algorithm_ctor = @Heir\nDqnAlgorithm.double_q = False"
    first = runs.train("first", PPO + text, initial_collect_steps=8, **SHORT)
    assert "Heir.double_q" not in Path("first/configured.gin").read_text()
    again = alf_like.train("first/configured.gin", root_dir="again")
    assert again.weights_sha256 == first.weights_sha256


@alf_like.configurable
class Latecomer:
    def __init__(self, size=0):
        self.size = size


sizes = []


@alf_like.configurable
def build_late(trainer):
    head = alf_like.networks.QNetwork(
        trainer.algorithm.observation_spec, trainer.algorithm.action_spec
    )
    sizes.append((Latecomer().size, len(next(head.parameters()))))


def test_a_class_that_is_first_built_in_mid_run_takes_its_bindings():
    text = "Latecomer.size = 3\nQNetwork.fc_layer_params = (5,)"
    runs.train("run", PPO + text, callbacks="[@build_late]", **SHORT)
    assert sizes == [(3, 5), (3, 5)] and "no effect" not in runs.log("run")
