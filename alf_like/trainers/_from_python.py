"""For a run that Python has configured: binds its arguments, and warns of what may surprise."""

import contextlib
import copy
import logging
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from alf_like._config import gin_names, gin_session
from alf_like._config.binding import SPREAD
from alf_like._config.python import configuration_of
from alf_like._config.statements import UNNAMED, Binding, references, to_text
from alf_like._runtime.agent import Agent
from alf_like.core._configurable.built import arguments_of, by_name
from alf_like.environments import create_environment
from alf_like.trainers.config import TrainerConfig

_log = logging.getLogger(__name__)

_BUILD_THE_AGENT = ("TrainerConfig.algorithm_ctor", "TrainerConfig.data_transformer_ctor")
_trained: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def bound_from_python(config: TrainerConfig, more: dict[str, Any]) -> Iterator[TrainerConfig]:
    """For a trainer that Python has built. In the block, its arguments are bindings too."""
    values = config._from_python() | more
    if not values and gin_session.is_active():
        yield config
        return
    configuration, config = configuration_of(values, config.root_dir), copy.copy(config)
    with gin_session.activated(configuration, on_top=True):
        # These reach their constructors without gin.
        pairs = (key.split(".") for key in values)
        gin_session.import_calls([("", gin_names.lookup(n).selector, p, ...) for n, p in pairs])
        for binding in configuration.bindings:
            if binding.key in SPREAD and binding.given is None:
                setattr(
                    config, binding.parameter, gin_session.resolve_reference(binding.value.name)
                )
        yield config


def environment_values(env: Any) -> dict[str, Any]:
    """The bindings for an id, for what makes an environment, or for `create_environment`."""
    if getattr(env, "func", env) is not create_environment:
        return {"create_environment.env_name": env}
    _, named = by_name(create_environment, getattr(env, "args", ()), getattr(env, "keywords", {}))
    known = gin_names.parameters(gin_names.lookup("create_environment"))
    return {f"create_environment.{name}": named[name] for name in named if name in known}


def is_of_agent(binding: Binding, bindings: Sequence[Binding]) -> bool:
    """Whether a trained agent is built from it."""
    chosen = [b.value for b in bindings if b.key == "TrainerConfig.algorithm_ctor"]
    is_argument = binding.name in [each.name for each in references(chosen[-1:])]
    return is_argument or binding.key in _BUILD_THE_AGENT


def _warn_if_unloadable(is_supervised: bool) -> None:
    bindings = gin_session.current_configuration().bindings
    own = {
        to_text(each)
        for binding in bindings
        if is_of_agent(binding, bindings)
        for each in references(binding.value)
        if each.name == UNNAMED or gin_names.is_of_script(each.name)
    }
    if own:
        noun = "model" if is_supervised else "policy"
        _log.warning(
            f"Another process cannot import %s. To load this run there, call load_{noun}(root_dir, "
            f"algorithm=...), or else move that part into a module. Here, run.{noun}() works.",
            " or ".join(sorted(own)),
        )


def _warn_of_missed_defaults(agent: Agent) -> None:
    """An optimizer that is built inside a function cannot know the algorithm's defaults."""
    for optimizer in {declaration.optimizer for declaration in agent.declarations()}:
        name, arguments = type(optimizer).__name__, arguments_of(optimizer)
        missed = [
            f"{parameter}={value!r}"
            for key, value in agent.algorithm.defaults.items()
            for owner, _, parameter in [key.partition(".")]
            if arguments and owner == name and parameter not in arguments[1]
            if getattr(own := getattr(optimizer, parameter, value), "source", own) != value
        ]
        if missed:
            kind = type(agent.algorithm).__name__
            _log.warning("This %s lacks %s's usual %s.", name, kind, ", ".join(missed))


def note_trained(agent: Agent) -> None:
    for module in agent.algorithm.modules():
        is_trained = any(parameter.requires_grad for parameter in module.parameters(False))
        if is_trained and isinstance(module, Hashable):
            _trained.add(module)


def warn_of_surprises(agent: Agent, is_supervised: bool, is_resumed: bool) -> None:
    _warn_if_unloadable(is_supervised)
    _warn_of_missed_defaults(agent)
    modules = agent.algorithm.named_modules()
    reused = [name for name, each in modules if isinstance(each, Hashable) and each in _trained]
    if reused and not is_resumed:
        _log.warning(
            "An earlier run has trained '%s' in place, and this one starts from those weights. For "
            "independent runs, build the module anew or return copy.deepcopy(module).",
            reused[0],
        )
