"""A user can copy the file of any algorithm or network into a project of their own."""

import ast
import shutil
import sys
from pathlib import Path

import gin
import pytest
import runs
from suite import ALGORITHMS, OFFLINE, SUPERVISED, on_classic_control, on_forks
from toy_images import GRAPH_SAC, WARM_START

import alf_like

PACKAGE = Path(alf_like.__file__).parent
OF_THE_PLATFORM = {"base", "supervised", "inputs"}
FILES = {
    path.stem: path
    for folder in ("algorithms", "networks")
    for path in sorted((PACKAGE / folder).glob("[!_]*.py"))
    if path.stem not in OF_THE_PLATFORM
}
OF_NAMED_TUPLES = {"_asdict", "_fields", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in OF_NAMED_TUPLES


def private_names_from_elsewhere(source):
    """Those that it imports, reads off another object, or inherits from another file."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store}
    own |= {n.target.id for n in nodes if isinstance(getattr(n, "target", None), ast.Name)}
    found = []
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            found += node.module.split(".")
        elif isinstance(node, ast.alias):
            found += node.name.split(".")
        elif isinstance(node, ast.Attribute):
            if ast.unparse(node.value) != "self" or node.attr not in own:
                found.append(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            found.append(ast.unparse(node.args[1]).strip("'"))
    return list(filter(is_private, found))


@pytest.mark.parametrize("name", FILES)
def test_a_file_uses_public_names_only(name):
    assert not private_names_from_elsewhere(FILES[name].read_text())


@pytest.mark.parametrize(
    "line",
    [
        "from alf_like.core._x import y",
        "from alf_like.core import _x",
        "import alf_like._x",
        "critic._x",
        "self._x()",
        "super()._x()",
        "getattr(critic, '_x', None)",
    ],
)
def test_a_private_name_would_be_found(line):
    assert private_names_from_elsewhere(line) == ["_x"]


def on_digits(name):
    return f"""{SUPERVISED[name]}
        TrainerConfig.data_ctor = @digits
        TrainerConfig.mini_batch_size = 512
    """


# Each set-up, and the files that it tries, one at a time, with a class that has to be the copy's.
SET_UPS = {
    "a2c": {"actor_critic": "ActorCriticAlgorithm"},
    "ppo": {"ppo": "PPOAlgorithm"},
    "mappo": {"mappo": "MappoAlgorithm"},
    "impala": {"vtrace": "VtraceLoss"},
    "curious_ppo": {"curiosity": "ICM"},
    "bc": {"bc": "BcAlgorithm"},
    "iql": {"iql": "IqlAlgorithm"},
    "td3_bc": {"td3_bc": "Td3BcAlgorithm"},
    "sac": {"sac": "SacAlgorithm"},
    "tqc": {"tqc": "TqcAlgorithm"},
    "crossq": {"crossq": "CrossQAlgorithm"},
    "pqn": {"pqn": "PqnAlgorithm"},
    "td3": {"ddpg": "Td3Algorithm"},
    "rainbow": {"dqn": "DqnAlgorithm", "td_loss": "NStepTDLoss", "q_heads": "CategoricalQHead"},
    "gumbel_muzero": {
        "muzero": "MuzeroAlgorithm",
        "mcts": "GumbelMCTS",
        "supports": "ScalarSupport",
    },
    "regularized_classifier": {
        "classifier": "Classifier",
        "regularizers": "CutMix",
        "classifiers": "MLP",
    },
    "hypernetwork": {"hypernetwork": "HyperNetwork"},
    "regressor": {"regressor": "Regressor"},
    "graph_sac": {"graph_sac": "GraphSacAlgorithm", "feature_extractor": "FeatureExtractor"},
}


def text_of(set_up):
    if set_up in ALGORITHMS:
        return on_classic_control(set_up) + "TrainerConfig.num_iterations = 3"
    if set_up == "curious_ppo":
        return text_of("ppo") + "\nPPOAlgorithm.intrinsic_reward_ctor = @ICM"
    if set_up in OFFLINE:
        return on_forks(set_up) + "TrainerConfig.num_iterations = 3"
    if set_up in SUPERVISED:
        return on_digits(set_up) + "TrainerConfig.num_iterations = 1"
    if set_up == "regressor":
        return """TrainerConfig.algorithm_ctor = @Regressor
            TrainerConfig.data_ctor = @arrays
            arrays.inputs = [[0], [1], [2], [3], [4]]
            arrays.targets = [0.0, 1.0, 4.0, 9.0, 16.0]
            TrainerConfig.num_iterations = 1"""
    return f"""{GRAPH_SAC}{WARM_START}
        GraphSacAlgorithm.extractor_ctor = @FeatureExtractor
        TrainerConfig.num_iterations = 4"""


@pytest.fixture
def copied(monkeypatch):
    """Copies a file to `mine/`, beside a gin file that imports it. Gin forgets it afterwards."""
    names = []

    def forget():
        for name in names:
            sys.modules.pop(name, None)
        for selector, record in list(gin.config._REGISTRY.items()):
            if record.module in names:
                gin.config._REGISTRY.pop(selector)

    def copy(name, text=""):
        forget()
        names.append(name)
        Path("mine").mkdir(exist_ok=True)
        shutil.copy(FILES[name], "mine")
        Path("mine/mine.gin").write_text(f"import {name}\n{text}")
        return "mine/mine.gin"

    yield copy
    forget()


def modules_by_class(root):
    loaded = (alf_like.load_policy if runs.status(root).get("env_name") else alf_like.load_model)(
        root
    )
    return {type(part).__name__: type(part).__module__ for part in loaded.algorithm.modules()}


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_copy_trains_to_the_weights_of_the_original(set_up, copied):
    runs.train("original", text_of(set_up))
    expected = runs.status("original")
    assert expected["updates"] > 0
    for name, class_name in SET_UPS[set_up].items():
        runs.train(name, text_of(set_up), copied(name))
        assert modules_by_class(name)[class_name] == name
        assert runs.status(name)["weights_sha256"] == expected["weights_sha256"]


def test_every_algorithm_file_is_tried():
    tried = {name for files in SET_UPS.values() for name in files}
    algorithms = {name for name, path in FILES.items() if path.parent.name == "algorithms"}
    assert algorithms - tried == {"intrinsic_reward", "target_entropy", "transitions"}


def test_a_copy_of_transitions_serves_a_copy_of_the_loss(copied):
    runs.train("original", text_of("rainbow"))
    shutil.copy(FILES["transitions"], "my_transitions.py")
    gin_file, loss = copied("td_loss"), Path("mine/td_loss.py")
    loss.write_text(loss.read_text().replace("alf_like.algorithms.transitions", "my_transitions"))
    runs.train("copy", text_of("rainbow"), gin_file)
    assert sys.modules["td_loss"].Transitions is sys.modules.pop("my_transitions").Transitions
    assert runs.status("copy")["weights_sha256"] == runs.status("original")["weights_sha256"]


def test_a_copy_takes_the_bindings_of_a_bundled_example_and_resumes(copied):
    text = "TrainerConfig.initial_collect_steps = 10\nSacAlgorithm.actor_update_period = 2"
    runs.train("original", text, "sac_pendulum", num_env_steps=20)
    gin_file = copied("sac", "include 'sac_pendulum'")
    for steps in (15, 20):
        runs.train("copy", text, gin_file, num_env_steps=steps)
    assert modules_by_class("copy")["SacAlgorithm"] == "sac"
    assert runs.status("copy")["weights_sha256"] == runs.status("original")["weights_sha256"]


def test_bindings_that_go_to_an_unused_copy_are_refused_with_the_name_of_the_original(copied):
    original = "algorithms.td_loss.OneStepTDLoss"
    message = f"OneStepTDLoss is never built, only the built-in of that name. Write {original} for"
    text = text_of("sac") + "\n{}.gamma = 0.5"
    with pytest.raises(alf_like.ConfigError, match=message):
        runs.train("run", text.format("OneStepTDLoss"), copied("td_loss"))
    runs.train("run", text.format(original), copied("td_loss"))
    assert modules_by_class("run")["OneStepTDLoss"] == "alf_like.algorithms.td_loss"
