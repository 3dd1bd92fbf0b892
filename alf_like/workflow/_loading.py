"""Rebuilds a run's agent from a checkpoint."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from alf_like._config import gin_session
from alf_like._config.reader import parse_configuration
from alf_like._config.statements import Configuration
from alf_like._runtime.agent import Agent, saved_interface
from alf_like._runtime.schedules import Schedules
from alf_like._storage.checkpoints import CheckpointStore
from alf_like._storage.record import RunRecord
from alf_like.core import _rules
from alf_like.core._streams import isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest
from alf_like.core.schedulers import Progress
from alf_like.core.specs import is_superpixel_graph
from alf_like.data.samples import DataFormat
from alf_like.environments._spaces import Interface
from alf_like.trainers import TrainerConfig

_FOR_TRAINING_ONLY = ("TrainerConfig.callbacks", "TrainerConfig.data_ctor")


@dataclasses.dataclass(frozen=True)
class Loaded:
    agent: Agent
    config: TrainerConfig
    iteration: int
    record: RunRecord

    @property
    def input_spec(self) -> Nest:
        return _input_spec(self.agent.interface)


def _input_spec(interface: Interface | DataFormat) -> Nest:
    return interface.input_spec if isinstance(interface, DataFormat) else interface.observation_spec


@contextlib.contextmanager
def loaded_run(
    root_dir: str | os.PathLike[str], which: str | int | None, supervised: bool | None = False
) -> Iterator[Loaded]:
    """A checkpoint's agent, on the CPU, with the run's bindings in force inside the block.

    With `which` None, the best checkpoint if there is one, and otherwise the latest. With
    `supervised` None the run may be of either kind, and a policy is by default the latest.
    """
    root = Path(root_dir).expanduser()
    store = CheckpointStore(root)
    if which is None:
        newest = next(store.readable(), None)
        is_policy = supervised is None and newest and newest.manifest["progress"]["env_steps"]
        which = "best" if newest and newest.manifest["best"] and not is_policy else "latest"
    checkpoint, state = store.read_policy(which)
    interface = saved_interface(state)
    is_both = supervised and is_superpixel_graph(_input_spec(interface))
    if supervised not in (None, isinstance(interface, DataFormat)) and not is_both:
        raise ConfigError(
            f"{root} holds a reinforcement learning run, which has a policy and no model. Use the "
            "play command, or alf_like.load_policy."
            if supervised
            else f"{root} holds a supervised run, which has a model and no policy. Use the "
            "predict command, or alf_like.load_model."
        )
    record = RunRecord(**checkpoint.manifest["run"])
    configuration = _configuration(root, record, checkpoint.manifest["overlay"])
    # The user's modules may draw or seed as they are imported.
    with isolated_streams(), _rules.following(record.rules), gin_session.activated(configuration):
        config = TrainerConfig()  # type: ignore[call-arg]
        with isolated_streams(seed=0):
            agent = config._agent(interface, torch.device("cpu"))
        try:
            agent.load_policy_state(state)
        except RuntimeError as error:
            raise ConfigError(
                f"{checkpoint.folder} does not fit the algorithm's code as it is now. Go back to "
                f"the revision that trained it. {error}"
            ) from None
        progress = checkpoint.manifest.get("phase_progress", checkpoint.manifest["progress"])
        Schedules(agent, Progress(**progress), config._bounded_optimizers)
        yield Loaded(agent, config, checkpoint.iteration, record)


def _configuration(root: Path, record: RunRecord, overlay: str) -> Configuration:
    configuration = record.configuration() + parse_configuration(overlay, "the run's journal", ())
    configuration.module_folders += [os.getcwd(), str(root.resolve())]
    configuration.bindings = [b for b in configuration.bindings if b.key not in _FOR_TRAINING_ONLY]
    if not any(binding.parameter == "algorithm_ctor" for binding in configuration.bindings):
        raise ConfigError(
            f"the run in {root} was given an algorithm that gin cannot name, so it cannot be "
            "rebuilt. Train with a class that is decorated with @alf_like.configurable."
        )
    return configuration
