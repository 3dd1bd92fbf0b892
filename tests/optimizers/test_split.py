import copy
import functools

import pytest
import runs
import torch
from suite import assert_resumes_exactly, on_classic_control
from torch import nn
from torch.testing import assert_close

from alf_like import ConfigError
from alf_like.algorithms import DqnAlgorithm, PPOAlgorithm, SacAlgorithm
from alf_like.core._configurable import using_defaults
from alf_like.core.specs import TensorSpec
from alf_like.networks import QNetwork
from alf_like.optimizers import SGD, Part, SplitOptimizer, TorchOptimizer
from alf_like.optimizers._assignment import Declaration, assign_parameters

BATCHES = torch.randint(5, (10, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = [nn.Embedding(5, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1)]
    return nn.ModuleDict({"net": nn.Sequential(*layers), "scale": nn.LayerNorm(1, bias=False)})


def group_of(model, *parts, rest=None):
    declaration = Declaration("main", SplitOptimizer(parts, rest), model, None, None, 1)
    return assign_parameters(model, [declaration])[0]


def shares(group):
    return [" ".join(parameters) for parameters in group.parts.values()]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"names": "net.1"}, "net.1.weight net.1.bias"),
        ({"names": ["scale", "*.4.bias"]}, "net.4.bias scale.weight"),
        ({"names": "net", "exclude": ["*.weight", "net.3"]}, "net.1.bias net.4.bias"),
        ({"ndim": 2, "exclude": "net.0"}, "net.1.weight net.3.weight net.4.weight"),
        ({"ndim": [0, 1], "names": "*.weight"}, "scale.weight"),
        ({"hidden_matrices": True}, "net.1.weight net.3.weight"),
    ],
    ids=str,
)
def test_a_part_takes_what_meets_all_its_conditions(model, conditions, expected):
    part, rest = shares(group_of(model, Part(SGD(), **conditions)))
    assert part == expected
    assert rest.split() == [n for n, _ in model.named_parameters() if n not in expected.split()]


def test_the_first_part_that_takes_a_parameter_has_it(model):
    found = shares(group_of(model, Part(SGD(), "net.3"), Part(SGD(), hidden_matrices=True)))
    assert found[:2] == ["net.3.weight net.3.bias", "net.1.weight"]


def test_a_part_may_be_frozen(model):
    model.net[1].requires_grad_(False)
    (rest,) = shares(group_of(model, Part(SGD(), "net.1")))
    assert "net.1" not in rest


BOX, CHOICE = TensorSpec((3,)), TensorSpec.discrete(2)
BOUNDED = TensorSpec((2,), "float32", -1, 1)
RAINBOW = functools.partial(QNetwork, dueling=True, noisy_std=0.5, fc_layer_params=(8, 8))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda o: PPOAlgorithm(BOX, BOUNDED, optimizer=o), ["actor", "critic"]),
        (lambda o: SacAlgorithm(BOX, BOUNDED, actor_optimizer=o), ["actor"]),
        (lambda o: SacAlgorithm(BOX, BOUNDED, critic_optimizer=o), ["critics.0", "critics.1"]),
        (lambda o: DqnAlgorithm(BOX, CHOICE, RAINBOW, o), ["q_network"]),
    ],
    ids=["ppo", "sac's actor", "sac's critics", "dueling"],
)
def test_hidden_matrices_of_built_in_networks_leave_out_first_layers_and_heads(make, expected):
    algorithm = make(SplitOptimizer([Part(SGD(), hidden_matrices=True)]))
    (group,) = (g for g in assign_parameters(algorithm, algorithm._declarations) if g.parts)
    assert shares(group)[0].split() == [f"{name}.encoder.layers.1.weight" for name in expected]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"names": ["net", "scael"]}], "Part.names has 'scael', .* Did you mean 'scale'"),
        ([{"ndim": 2, "exclude": "head"}], r"Part.exclude has 'head', .* net.0.weight \(5, 4\)"),
        ([{"ndim": 4}], r"the Part with ndim=\[4\] takes no parameter of optimizer 'main'"),
        ([{"names": "net"}, {"ndim": 2}], "earlier parts have them all"),
        ([{}], "a Part must say which parameters it takes"),
        ([], "SplitOptimizer.parts needs a Part"),
    ],
)
def test_a_choice_of_nothing_is_refused(model, parts, message):
    with pytest.raises(ConfigError, match=message):
        group_of(model, *(Part(SGD(), **conditions) for conditions in parts))


@pytest.mark.parametrize("given", [Part(SGD(), ndim=2), [SGD(), SGD()]], ids=["part", "list"])
def test_parts_without_a_split_get_a_message_with_the_right_form(given):
    with pytest.raises(ConfigError, match=r"PPOAlgorithm\.optimizer takes one .* SplitOptimizer"):
        PPOAlgorithm(BOX, CHOICE, optimizer=given)


def test_a_split_within_a_split_is_refused():
    with pytest.raises(ConfigError, match=r"Part\.optimizer cannot be a SplitOptimizer"):
        Part(SplitOptimizer([Part(SGD(), ndim=1)]), ndim=2)


@pytest.mark.parametrize("own_limit", [None, 0.05])
def test_parts_step_as_in_a_plain_loop_that_clips_them_all_together(model, own_limit):
    theirs = copy.deepcopy(model)
    fast = TorchOptimizer(torch.optim.SGD, lr=0.3, momentum=0.9, gradient_clipping=own_limit)
    rest = SGD(0.1, gradient_clipping=0.2, clip_by_global_norm=True)
    group = group_of(model, Part(fast, hidden_matrices=True), Part(SGD(0.5), ndim=1), rest=rest)
    hidden = [theirs.net[n].weight for n in (1, 3)]
    optimizers = [
        torch.optim.SGD(hidden, lr=0.3, momentum=0.9),
        torch.optim.SGD([p for p in theirs.parameters() if p.ndim == 1], lr=0.5),
        torch.optim.SGD([theirs.net[n].weight for n in (0, 4)], lr=0.1),
    ]
    for words in BATCHES:
        gradient = group.gradient((model.net(words)[:, 0] - words).square().mean(), False)
        with torch.no_grad():
            group.apply(gradient, None)
        theirs.zero_grad()
        (theirs.net(words)[:, 0] - words).square().mean().backward()
        unclipped = [p.grad.clone() for p in hidden]
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.2)
        for parameter, own in zip(hidden, unclipped) if own_limit else ():
            parameter.grad = own
            nn.utils.clip_grad_norm_(parameter, own_limit)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(model.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("own", "rests", "moved"), [({}, 2.0, 2.0), ({}, None, 4.0), ({"gradient_clipping": 1}, 2.0, 1)]
)
def test_an_algorithms_default_clipping_is_not_a_parts_own(own, rests, moved):
    layer = nn.Linear(1, 1)
    start = layer.bias.item()
    with using_defaults({"SGD.gradient_clipping": 1}):
        part, rest = Part(SGD(1.0, **own), names="bias"), SGD(1.0, gradient_clipping=rests)
    group = group_of(layer, part, rest=rest)
    gradient = group.gradient(4 * layer(torch.zeros(1)).sum(), False)
    with torch.no_grad():
        group.apply(gradient, None)
    assert start - layer.bias.item() == pytest.approx(moved)


PPO = f"""{on_classic_control("ppo")}
    ActorDistributionNetwork.fc_layer_params = (8, 8)
    ValueNetwork.fc_layer_params = (8, 8)
    PPOAlgorithm.optimizer = @SplitOptimizer()
    SplitOptimizer.parts = [@Part()]
    Adam.lr = 0.0005
"""
MUON = f"""{PPO}Part.hidden_matrices = True
    Part.optimizer = @TorchOptimizer()
    TorchOptimizer.cls = @torch.optim.Muon
    TorchOptimizer.lr = 0.25
"""


def test_check_shows_who_owns_what():
    lines = runs.check(None, runs.bindings(MUON, num_iterations=1), "run").splitlines()
    start = lines.index("main: in parts")
    title = "  Muon, for hidden_matrices=True, clipped as the rest is: TorchOptimizer(cls=Muon"
    assert lines[start + 2].startswith(title)
    assert lines[start + 3 : start + 5] == [
        f"    {name}.encoder.layers.1.weight (8, 8)" for name in ("actor", "critic")
    ]
    assert lines[start + 5].startswith("  the rest: Adam(lr=0.0005, ")
    assert "gradient_clipping=0.5" in lines[start + 5]


def test_names_reach_the_summaries():
    text = f"{MUON}Adam.name = 'agent'\nTorchOptimizer.name = 'inner'"
    runs.train("run", text, num_iterations=1, summary_interval=1)
    events = runs.events("run/train")
    rates = {tag: float(values[0][1]) for tag, values in events.items() if tag.startswith("lr/")}
    assert rates == pytest.approx({"lr/agent": 5e-4, "lr/agent/inner": 0.25})
    assert "grad_norm/agent" in events


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [False, True])
def test_ppo_with_muon_resumes_exactly(compiles):
    assert_resumes_exactly(MUON, compile=compiles)


@pytest.mark.slow
def test_two_equal_adams_train_as_one():
    split = f"{PPO}Part.names = 'critic'\nPart.optimizer = @Adam()\n"
    runs.train("split", split, num_iterations=3, compile=True)
    whole = "\n".join(line for line in PPO.splitlines() if "SplitOptimizer" not in line)
    runs.train("whole", whole, num_iterations=3, compile=True)
    assert_close(runs.saved("split")["weights"], runs.saved("whole")["weights"])


@pytest.mark.slow
def test_a_checkpoint_fits_no_other_parts_of_the_same_size():
    text = f"{PPO}Part.optimizer = @Adam()\nPart.names = "
    runs.train("run", f"{text}'actor.encoder'", num_iterations=1)
    with pytest.raises(ConfigError, match=r"(?s)does not fit.*Part\.names"):
        runs.train("run", f"{text}'critic.encoder'", num_iterations=2)
