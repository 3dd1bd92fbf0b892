"""A run's bindings: adds those from Python, and refuses those that have no effect."""

import contextlib
import copy
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from alf_like._config import gin_names, gin_session
from alf_like._config.audit import Verdict, audit
from alf_like._config.binding import SPREAD
from alf_like._config.python import configuration_of
from alf_like._config.statements import UNNAMED, Binding, references, to_text
from alf_like._runtime.agent import Agent
from alf_like.core._configurable.built import arguments_of, by_name
from alf_like.core.errors import ConfigError
from alf_like.environments import create_environment
from alf_like.trainers.config import TrainerConfig

_log = logging.getLogger(__name__)

_BUILD_THE_AGENT = ("TrainerConfig.algorithm_ctor", "TrainerConfig.data_transformer_ctor")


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


def check_bindings(
    config: TrainerConfig, why_unused: Callable[[str], str | None], accepted: Collection[str]
) -> list[str]:
    """Raise, warn or give notice. Returns the keys of the bindings that have no effect.

    Args:
        why_unused: Says why the feature of a key is not in use, if it is not.
        accepted: The keys that an earlier start of the run found idle and let pass.
    """
    for notice in gin_session.session().notices:
        _log.info("%s", notice)
    findings = [f for f in audit(why_unused) if f.verdict is not Verdict.NOT_YET]
    new = [finding for finding in findings if finding.key not in accepted]
    mistakes = [str(finding) for finding in new if finding.verdict is Verdict.MISTAKE]
    if mistakes and config.unused_bindings == "error":
        remedy = "To train all the same, set TrainerConfig.unused_bindings = 'warn'."
        raise ConfigError("\n".join([*mistakes, remedy]))
    for finding in new:
        is_mistake = finding.verdict is Verdict.MISTAKE
        _log.log(logging.WARNING if is_mistake else logging.INFO, "%s", finding)
    return sorted(finding.key for finding in findings if finding.key)


def is_of_agent(binding: Binding, bindings: Sequence[Binding]) -> bool:
    """Whether a trained agent is built from it."""
    chosen = [b.value for b in bindings if b.key == "TrainerConfig.algorithm_ctor"]
    is_argument = binding.name in [each.name for each in references(chosen[-1:])]
    return is_argument or binding.key in _BUILD_THE_AGENT


def warn_if_unloadable(is_supervised: bool) -> None:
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


def warn_of_missed_defaults(agent: Agent) -> None:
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


def warn_of_bindings_never_used(why_unused: Callable[[str], str | None]) -> None:
    """At the end of a run: the bindings that code might have used later, and did not."""
    for finding in audit(why_unused):
        if finding.verdict is Verdict.NOT_YET:
            _log.warning("%s", finding)
