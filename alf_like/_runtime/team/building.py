"""Builds each group's transformers and algorithm, and joins them."""

from collections.abc import Callable

from alf_like._config import gin_session
from alf_like._runtime.team.algorithm import Team
from alf_like._runtime.team.steps import ByGroup
from alf_like.algorithms.base import Algorithm, OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_like.core.errors import ConfigError
from alf_like.data.transformers import _Chain
from alf_like.environments._spaces import Interface

_OF_THE_LOOP = (
    "train_iter unroll train_from_unroll finish_iteration collect_initial_steps "
    "observe_for_replay train_from_replay_buffer"
)
_ALGORITHM, _STATE = "TrainerConfig.algorithm_ctor", "create_environment.global_state"


def build_team(
    interface: Interface, build: Callable[[Interface], tuple[_Chain, Algorithm]]
) -> tuple[_Chain, Team]:
    """`build` is called for each group, in the gin scope of its name."""
    chains, members = {}, {}
    for name in interface.groups:
        with gin_session.scoped(name):
            chains[name], members[name] = build(interface.of_group(name))
        _check(members[name], "global_state" in interface.observation)
    first, *others = members
    for name in (name for name in others if members[name].window != members[first].window):
        raise ConfigError(
            f"all groups train on the same steps, but '{first}' needs {members[first].window} and "
            f"'{name}' needs {members[name].window}. Give them the same number of steps in their "
            "returns and burn-in, and a memory or an intrinsic reward to all or to none.",
            _ALGORITHM,
        )
    by_group = ByGroup(interface, chains)
    # Logs and errors name an algorithm by its class.
    kind = type(type(members[first]).__name__, (Team, _base(members[first])), {})
    team = kind(interface, by_group.transformed_observation_spec, members)
    return by_group, team


def _base(member: Algorithm) -> type:
    return OffPolicyAlgorithm if isinstance(member, OffPolicyAlgorithm) else OnPolicyAlgorithm


def _check(member: Algorithm, has_state: bool) -> None:
    kind, base = type(member), _base(member)
    problems = [
        f"has a {method} of its own"
        for method in _OF_THE_LOOP.split()
        if getattr(kind, method, None) is not getattr(base, method, None)
    ]
    problems += ["stores episodes in a layout of its own"] if member.episode_layout else []
    if problems:
        raise ConfigError(
            f"{kind.__name__} {problems[0]}, so it cannot share a run's steps with other agents. "
            "Use an algorithm that keeps the usual iteration, such as PPOAlgorithm.",
            _ALGORITHM,
        )
    if member.uses_global_state and not has_state:
        raise ConfigError(f"{kind.__name__} needs the global state. Set {_STATE} = True.", _STATE)
    if has_state and not member.uses_global_state:
        raise ConfigError(
            f"{kind.__name__} would act on the global state, which a trained agent does not get. "
            f"Unset {_STATE}, or use MappoAlgorithm.",
            _STATE,
        )
