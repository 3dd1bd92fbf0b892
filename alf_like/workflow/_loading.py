"""Rebuilds a run's agent from a checkpoint."""

import contextlib
import copy
import dataclasses
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from alf_like._config import gin_names, gin_session
from alf_like._config.python import edited_classes
from alf_like._config.reader import parse_configuration
from alf_like._config.statements import (
    UNNAMED,
    Binding,
    Configuration,
    Reference,
    to_text,
)
from alf_like._runtime.agent import Agent, saved_interface
from alf_like._runtime.schedules import Schedules
from alf_like._storage.checkpoints import CheckpointStore
from alf_like._storage.record import RunRecord
from alf_like._storage.run_folder import is_offline
from alf_like.core import _rules
from alf_like.core._streams import isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest
from alf_like.core.schedulers import Progress
from alf_like.core.specs import is_superpixel_graph
from alf_like.data.samples import DataFormat
from alf_like.environments._spaces import Interface
from alf_like.trainers import TrainerConfig
from alf_like.trainers._from_python import is_of_agent
from alf_like.workflow._scores import best_seed_folder

_log = logging.getLogger(__name__)

_ALGORITHM, _TRANSFORMERS = "TrainerConfig.algorithm_ctor", "TrainerConfig.data_transformer_ctor"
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
    root_dir: str | os.PathLike[str],
    which: str | int | None,
    supervised: bool | None = False,
    given: Configuration | None = None,
) -> Iterator[Loaded]:
    """A checkpoint's agent, on the CPU, with the run's bindings in force inside the block.

    With `which` None, the best checkpoint if there is one, and otherwise the latest. With
    `supervised` None the run may be of either kind, and a policy is by default the latest.
    `given` has what the caller knows better than the record.
    """
    root = Path(root_dir).expanduser()
    root = best_seed_folder(root) or root
    store = CheckpointStore(root)
    if which is None:
        newest = next(store.readable(), None)
        progress = newest.manifest["progress"] if newest else {}
        is_policy = supervised is None and (progress.get("env_steps") or is_offline(progress))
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
    overlay = checkpoint.manifest["overlay"]
    configuration = _configuration(root, record, overlay, given or Configuration())
    # The user's modules may draw or seed as they are imported.
    with isolated_streams(), _rules.following(record.rules), gin_session.activated(configuration):
        config = TrainerConfig()  # type: ignore[call-arg]
        with isolated_streams(seed=0):
            agent = config._agent(interface, torch.device("cpu"))
        own = [b for b in configuration.bindings if is_of_agent(b, configuration.bindings)]
        if any(binding.descriptions for binding in own):
            agent = copy.deepcopy(agent)  # It may hold a module that the script has built.
        for name in edited_classes(own, record.code, record.seed) if record.code else ():
            _log.warning("%s, or a variable that it reads, has changed since it was trained.", name)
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


def _configuration(
    root: Path, record: RunRecord, overlay: str, given: Configuration
) -> Configuration:
    """Without what only the run's script has, unless the agent cannot do without it."""
    stored = record.configuration()
    stored.module_folders += [os.getcwd(), str(root.resolve())]
    stored.bindings = [b for b in stored.bindings if b.key not in _FOR_TRAINING_ONLY]
    own = [
        b for b in stored.bindings if b.key in (record.from_python or ()) or "__main__" in str(b)
    ]
    needed = [binding for binding in own if is_of_agent(binding, stored.bindings)]
    keys = {binding.key for binding in given.bindings}
    replaced = [
        b for b in needed if b.key in keys or (_ALGORITHM in keys and b.key != _TRANSFORMERS)
    ]
    missing = _not_at_hand([binding for binding in own if binding not in replaced], stored)
    if lacking := [binding for binding in missing if binding in needed]:
        argument = "data_transformer_ctor" if lacking[0].key == _TRANSFORMERS else "algorithm"
        raise ConfigError(
            f"the run in {root} has a part that cannot be imported: {lacking[0]}. In Python, pass "
            f"load_policy or load_model the `{argument}` that trained it."
        )
    _warn_of_differences(replaced, given.bindings)
    stored.bindings = [b for b in stored.bindings if b not in replaced and b not in missing] + [
        dataclasses.replace(b, value=Reference(UNNAMED, True, (("", to_text(b.value)),)))
        for b in missing
        if b.name == "create_environment"  # `play` then says what it lacks.
    ]
    changed = parse_configuration(overlay, "the run's journal", ())
    configuration = stored + given + changed
    if not any(binding.key == _ALGORITHM for binding in configuration.bindings):
        raise ConfigError(
            f"the run in {root} has not recorded its algorithm. In Python, pass load_policy or "
            "load_model the `algorithm` that trained it."
        )
    return configuration


def _not_at_hand(bindings: list[Binding], stored: Configuration) -> list[Binding]:
    """Those that name something which is missing even with the imports of `stored`."""
    if not bindings:
        return []
    with isolated_streams(), gin_session.activated(dataclasses.replace(stored, bindings=[])):
        return [
            binding
            for binding in bindings
            if not all(map(gin_names.exists, binding.names))
            or not all(map(gin_names.has_object, binding.descriptions))
        ]


def _warn_of_differences(stored: list[Binding], given: list[Binding]) -> None:
    """Other settings may well fit the weights, and then act differently. Modules do not count."""
    old, new = (
        {re.sub(r"\b[A-Za-z_][\w.]*\.", "", str(b)) for b in each} for each in (stored, given)
    )
    if stored and old != new:
        _log.warning(
            "The run was trained with %s, but is loaded with %s.",
            *("; ".join(sorted(a - b)) or "the defaults" for a, b in ((old, new), (new, old))),
        )
