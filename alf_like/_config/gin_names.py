"""Which module defines each built-in gin name. A module is imported when a name is first used."""

import collections
import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import gin

from alf_like._config import imported
from alf_like._config.statements import UNNAMED
from alf_like.core.errors import ConfigError, _suggest

_NAMES_BY_MODULE = {
    "alf_like.trainers.config": "TrainerConfig",
    "alf_like.trainers.initial_weights": "InitialWeights",
    "alf_like.trainers.trackers": "MlflowLogger WandbLogger",
    "alf_like.algorithms.actor_critic": "ActorCriticAlgorithm ActorCriticLoss",
    "alf_like.algorithms.ppo": "PPOAlgorithm PPOLoss",
    "alf_like.algorithms.mappo": "MappoAlgorithm",
    "alf_like.algorithms.dqn": "DqnAlgorithm",
    "alf_like.algorithms.sac": "SacAlgorithm",
    "alf_like.algorithms.tqc": "TqcAlgorithm",
    "alf_like.algorithms.crossq": "CrossQAlgorithm",
    "alf_like.algorithms.pqn": "PqnAlgorithm",
    "alf_like.algorithms.vtrace": "VtraceLoss",
    "alf_like.algorithms.bc": "BcAlgorithm",
    "alf_like.algorithms.iql": "IqlAlgorithm",
    "alf_like.algorithms.td3_bc": "Td3BcAlgorithm",
    "alf_like.algorithms.curiosity": "RND ICM",
    "alf_like.data.hindsight": "HindsightSampler",
    "alf_like.algorithms.target_entropy": "calc_default_target_entropy",
    "alf_like.algorithms.intrinsic_reward": "IntrinsicReward",
    "alf_like.algorithms.td_loss": "OneStepTDLoss NStepTDLoss",
    "alf_like.algorithms.ddpg": "DdpgAlgorithm Td3Algorithm",
    "alf_like.algorithms.muzero": "MuzeroAlgorithm",
    "alf_like.algorithms.mcts": "MCTS GumbelMCTS",
    "alf_like.networks.muzero_models": "MlpModel ResidualModel",
    "alf_like.networks.supports": "ScalarSupport CategoricalSupport",
    "alf_like.environments.opponents": "RandomOpponent WinOrBlockOpponent PerfectOpponent",
    "alf_like.algorithms.graph_sac": "GraphSacAlgorithm",
    "alf_like.algorithms.feature_extractor": "FeatureExtractor",
    "alf_like.networks.graph": "EdgeNetwork GraphActorNetwork GraphCriticNetwork",
    "alf_like.networks.unet": "UNet",
    "alf_like.environments.segmentation": "SegmentationEnv",
    "alf_like.data.intensity": "IntensityScale",
    "alf_like.data.superpixels": "Superpixels",
    "alf_like.data.sources.tiles": "image_tiles",
    "alf_like.data.sources.discs": "discs",
    "alf_like.data.sources.segmentation_folder": "segmentation_folder",
    "alf_like.environments.create": "create_environment",
    "alf_like.environments.atari": "AtariPreprocessing",
    "alf_like.data.replay_buffer": "ReplayBuffer",
    "alf_like.data.transformers": (
        "ObservationNormalizer RewardNormalizer RewardScaling RewardClipping FrameStacker"
    ),
    "alf_like.data.splits": "split_data",
    "alf_like.data.sources.images": "image_folder",
    "alf_like.data.sources.table": "text_table",
    "alf_like.data.sources.arrays": "arrays digits",
    "alf_like.data.sources.datasets": "torch_dataset",
    "alf_like.algorithms.classifier": "Classifier",
    "alf_like.algorithms.regressor": "Regressor",
    "alf_like.algorithms.regularizers": "CutMix VirtualAdversarialLoss ConditionalDecoder",
    "alf_like.algorithms.hypernetwork": "HyperNetwork",
    "alf_like.networks.classifiers": "MLP ResNet",
    "alf_like.networks.text": "TransformerClassifier",
    "alf_like.trainers.phase": "Phase",
    "alf_like.data.reward_noise": "RewardNoise",
    "alf_like.networks.encoder": "EncodingNetwork",
    "alf_like.networks.layers": "SimbaLayers BatchRenorm",
    "alf_like.networks.attention": "AttentionMemory",
    "alf_like.networks.target": "TargetNetwork",
    "alf_like.networks.actors": "ActorDistributionNetwork ActorNetwork",
    "alf_like.networks.critics": "ValueNetwork CriticNetwork Ensemble",
    "alf_like.networks.q_network": "QNetwork",
    "alf_like.networks.q_heads": "CategoricalQHead QuantileQHead ImplicitQuantileQHead",
    "alf_like.networks.latent": "VariationalLatent",
    "alf_like.networks.projections": "NormalProjectionNetwork clipped_exp",
    "alf_like.ops._activations": ("relu relu_ tanh sigmoid exp elu gelu silu leaky_relu softplus"),
    "alf_like.optimizers.rules": "Adam AdamW RAdam SGD",
    "alf_like.optimizers.torch_optimizer": "TorchOptimizer",
    "alf_like.optimizers.split": "SplitOptimizer Part",
    "alf_like.ops.losses": "element_wise_squared_loss element_wise_huber_loss",
    "alf_like.core.schedulers": (
        "ConstantScheduler LinearScheduler StepScheduler ExponentialScheduler StepDecayScheduler "
        "GaussianDecayScheduler"
    ),
    "alf_like.core.followers": "RunningAverageScheduler FollowLeaderScheduler",
}
BUILT_IN = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}


_objects: collections.ChainMap[str, Any] = collections.ChainMap()


@contextlib.contextmanager
def knowing(objects: dict[str, Any]) -> Iterator[None]:
    """Within the block, these names, and descriptions after an `@`, stand for these objects."""
    _objects.maps.insert(0, objects)
    try:
        yield
    finally:
        del _objects.maps[0]


def has_object(description: str) -> bool:
    return f"@{description}" in _objects


def object_of(description: str) -> Any:
    if not has_object(description):
        raise ConfigError(
            f"the run was given `{description}` in Python, which has no name to import it by. "
            "Use the script that started it, or move that part into a module."
        )
    return _objects[f"@{description}"]


def is_loaded(name: str) -> bool:
    """Whether `name` is known already, so that using it imports nothing."""
    if name in _objects or name == UNNAMED or gin.config._REGISTRY.matching_selectors(name):
        return True
    return hasattr(sys.modules.get(name.rpartition(".")[0]), "__dict__") and exists(name)


def exists(name: str) -> bool:
    try:
        return bool(lookup(name))
    except ConfigError:
        return False


def lookup(name: str) -> Any:
    """Gin's record of a configurable. Raises `ConfigError` for an unknown or ambiguous name."""
    if name in _objects:
        return imported.record_of(_objects[name], name)
    if name == UNNAMED:
        return imported.record_of(object_of, name)
    module = BUILT_IN.get(name.rpartition(".")[2])
    if module is not None and module not in sys.modules:
        importlib.import_module(module)
    registry = gin.config._REGISTRY
    selectors = registry.matching_selectors(name)
    # A user's name wins, so that a new built-in name cannot break an existing file.
    selectors = [s for s in selectors if not is_built_in(s)] or selectors
    if len(selectors) == 1:
        return registry[selectors[0]]
    if selectors:
        raise ConfigError(f"'{name}' is ambiguous. Write {' or '.join(sorted(selectors))}.")
    if not name.startswith("alf.") and (found := imported.find(name)) is not None:
        return imported.record_of(found, name)
    prefix, dot, last = name.rpartition(".")
    known = {*BUILT_IN, *(r.name for s, r in registry.items() if not imported.written_path(s))}
    if last in known:
        advice = f" Did you mean '{last}'?"
    else:
        advice = _suggest(last, known).replace("mean '", f"mean '{prefix}{dot}")
    if dot:
        advice = f" There is no module '{name.partition('.')[0]}' to import it from.{advice}"
    advice = advice or f" If it is yours, write it with its module, as in my_module.{name}."
    raise ConfigError(f"unknown name '{name}'.{advice}")


def is_built_in(selector: str) -> bool:
    """Some of torch's functions are registered with ours."""
    return selector.startswith(("alf_like.", "torch."))


def is_of_script(name: str) -> bool:
    """Whether another process could not import what the name stands for."""
    record = lookup(name)
    return not is_built_in(record.selector) and imported.is_of_script(record.wrapped)


def short_name(record: Any) -> str:
    """The name to write in a file."""
    if record.wrapped is object_of:
        return UNNAMED
    if path := imported.written_path(record.selector):
        return path
    if record.selector.startswith("torch."):
        return record.selector
    return gin.config._REGISTRY.minimal_selector(record.selector)


def parameters(record: Any) -> dict[str, inspect.Parameter]:
    """Those that gin can set."""
    every = inspect.signature(record.wrapped).parameters
    return {name: p for name, p in every.items() if name not in (record.denylist or ())}
