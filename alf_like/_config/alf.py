"""All that is there for the gin files of ALF. docs/start/from_alf.md has the user's side.

A file is translated into ordinary bindings before gin sees it, and a run stores only those.
"""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from alf_like._config import gin_names
from alf_like._config.statements import (
    Binding,
    Configuration,
    Macro,
    Reference,
    leaves,
    map_leaves,
    references,
    to_text,
)
from alf_like.core.errors import ConfigError, _suggest

_ALGORITHM = "TrainerConfig.algorithm_ctor"
_SPECS = "observation_spec = @get_observation_spec()\naction_spec = @get_action_spec()\n"
_BASE_FILES = {
    f"{name}.gin": f"import alf\n{_SPECS}{_ALGORITHM} = @Agent\nAgent.rl_algorithm_cls = @{kind}"
    for name, kind in (("sac", "SacAlgorithm"), ("ppo", "PPOAlgorithm"), ("ddpg", "DdpgAlgorithm"))
}
_SPEC_GETTERS = ("get_observation_spec", "get_action_spec")
_SPEC_PARAMETERS = ("input_tensor_spec", "output_tensor_spec", "observation_spec", "action_spec")
_NAMES = {"AdamTF": "Adam"}
_KEYS = {
    "ReplayBuffer.max_length": "TrainerConfig.replay_buffer_length",
    "TrainerConfig.num_updates_per_train_step": "TrainerConfig.num_updates_per_train_iter",
    "Adam.learning_rate": "Adam.lr",
    "suite_gym.load.max_episode_steps": "create_environment.max_episode_steps",
    "suite_gym.load.gym_env_wrappers": "create_environment.gym_env_wrappers",
}
_MUJOCO = (
    "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum "
    "Reacher Swimmer Walker2d"
)
# Ids that Gymnasium has removed, with the nearest that it has.
_OLD_IDS = {
    f"{name}-v{old}": f"{name}-v{new}"
    for names, olds, new in (
        ("Pendulum Acrobot FrozenLake FrozenLake8x8 Blackjack CliffWalking", [0], 1),
        ("LunarLander LunarLanderContinuous BipedalWalker BipedalWalkerHardcore", [2], 3),
        ("CarRacing", [0, 1, 2], 3),
        (_MUJOCO, [2, 3], 4),
        ("Pusher", [2], 5),
    )
    for name in names.split()
    for old in olds
}
# These change neither what is learned nor what is measured, so a notice is enough.
_WITHOUT_EFFECT = {
    *(
        f"TrainerConfig.{name}"
        for name in (
            *("summaries_flush_secs", "summary_max_queue", "summarize_first_interval"),
            *("summarize_action_distributions", "summarize_output", "metric_min_buffer_size"),
            *("async_eval", "confirm_checkpoint_upon_crash", "use_tf_functions", "code_snapshots"),
        )
    ),
    "create_environment.nonparallel",
    "create_environment.start_serially",
}
_USUAL: dict[str, list[Any]] = {  # What these settings ask for is how it always is.
    "create_environment.env_load_fn": [
        Reference(f"suite_{n}.load", False) for n in ("gym", "mujoco")
    ],
    "TrainerConfig.temporally_independent_train_step": [True, False, None],
    "TrainerConfig.replayer": ["uniform"],
}
_LABELS = ("debug_summaries", "name")  # In ALF, nearly every class takes these.
_TAU = 0.05  # ALF's default for SAC and DDPG.
_MOST_PROBLEMS = 20


def is_module(name: str) -> bool:
    return name.partition(".")[0] == "alf"


def included(name: str) -> str | None:
    """What stands in for one of ALF's base files, where the user has none of that name."""
    path = PurePath(name)
    is_alfs = len(path.parts) == 1 or "alf" in path.parts
    return _BASE_FILES.get(path.name) if is_alfs else None


def translated(configuration: Configuration) -> Configuration:
    """Call it once the user's modules are imported, since their names win over ALF's."""
    translation = _Translation(configuration)
    translation.replace_old_environment()
    if any(map(is_module, configuration.imports)) or translation.has_names_of_alf():
        translation.translate()
    if not translation.notices:
        return configuration
    imports = {name: where for name, where in configuration.imports.items() if not is_module(name)}
    bindings, notices = translation.bindings, translation.notices
    return dataclasses.replace(configuration, imports=imports, bindings=bindings, notices=notices)


def _record(name: str) -> Any:
    try:
        return gin_names.lookup(name)
    except ConfigError:
        return None


def _is_removed(env_name: str) -> bool:
    """A package that has been imported may register an old id again."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    entry_point = getattr(registry.get(env_name), "entry_point", None)
    return env_name in _OLD_IDS and not isinstance(entry_point, str)


def _bare(name: str) -> str:
    return name.rpartition(".")[2]


def _is_alfs(name: str, among: Sequence[str]) -> bool:
    return _bare(name) in among and not gin_names.is_loaded(name)


class _Translation:
    def __init__(self, configuration: Configuration) -> None:
        self.bindings = list(configuration.bindings)
        self.notices: list[str] = []
        self._problems: list[str] = []

    def _note(self, binding: Binding, text: str) -> None:
        self.notices.append(f"{binding.where}: {text}")

    def _refuse(self, binding: Binding, what: str, advice: str = "") -> None:
        self._problems.append(f"{binding.where}: {what} is unsupported.{advice}")

    def _last(self, key: str) -> Binding | None:
        return next((b for b in reversed(self.bindings) if b.key == key), None)

    def _value(self, key: str) -> Any:
        """With a macro that stands for the whole of it looked up."""
        binding, seen = self._last(key), set()
        while binding and isinstance(binding.value, Macro) and binding.key not in seen:
            seen.add(binding.key)
            binding = self._last(binding.value.name)
        return binding and binding.value

    def replace_old_environment(self) -> None:
        for position, binding in enumerate(self.bindings):
            is_name = binding.parameter in ("env_name", "")
            if is_name and isinstance(old := binding.value, str) and _is_removed(old):
                self.bindings[position] = dataclasses.replace(
                    binding, value=_OLD_IDS[old], given=None
                )
                self._note(binding, f"Gymnasium has {_OLD_IDS[old]} for {old}. Scores may differ.")

    def has_names_of_alf(self) -> bool:
        names = [name for binding in self.bindings for name in binding.names]
        if any(_is_alfs(name, ("Agent", *_SPEC_GETTERS, *_NAMES)) for name in names):
            return True
        has_loss = self._last("ActorCriticAlgorithm.loss_class") is not None
        return has_loss and self._value(_ALGORITHM) == Reference("PPOAlgorithm", False)

    def translate(self) -> None:
        self.notices.append(
            "This is read as a file of ALF's. What it leaves unset takes alf_like's defaults, "
            "which configured.gin lists."
        )
        self._drop_specs()
        self._check_namesakes()
        self.bindings = list(map(self._renamed, self.bindings))
        self._unwrap_agent()
        self.bindings = list(map(self._fitted, filter(self._has_effect, self.bindings)))
        self._keep_pace_of_targets()
        self._fit_exploration()
        if self._problems:
            shown = list(dict.fromkeys(self._problems))[:_MOST_PROBLEMS]
            remedy = "Remove or replace those lines; docs/start/from_alf.md says what there is."
            raise ConfigError("\n".join([*shown, remedy]))

    def _drop_specs(self) -> None:
        """The platform gives each algorithm and network its specs."""
        macros: set[str] = set()

        def is_spec(leaf: Any) -> bool:
            if isinstance(leaf, Reference):
                return _is_alfs(leaf.name, _SPEC_GETTERS)
            return isinstance(leaf, Macro) and leaf.name in macros

        def is_all_specs(value: Any) -> bool:
            return bool(found := list(leaves(value))) and all(map(is_spec, found))

        def without_specs(leaf: Any) -> Any:
            if not isinstance(leaf, Reference):
                return leaf
            kept = tuple(pair for pair in leaf.arguments if not is_all_specs(pair[1]))
            return dataclasses.replace(leaf, arguments=kept)

        def with_specs() -> list[Binding]:
            """A macro's first, since an argument may be one."""
            if found := [b for b in self.bindings if not b.parameter and is_all_specs(b.value)]:
                return found
            self.bindings = [
                dataclasses.replace(b, value=map_leaves(without_specs, b.value))
                for b in self.bindings
            ]
            return [b for b in self.bindings if any(map(is_spec, leaves(b.value)))]

        while found := with_specs():
            for binding in found:
                is_plain = all(map(is_spec, leaves(binding.value)))
                if not binding.parameter and is_plain:
                    macros.add(binding.key)
                elif binding.parameter not in _SPEC_PARAMETERS or not is_plain:
                    advice = " Specs reach algorithms and networks through their constructors."
                    self._refuse(binding, f"a spec in {binding.key}", advice)
            dropped = set(map(id, found))
            self.bindings = [binding for binding in self.bindings if id(binding) not in dropped]

    def _check_namesakes(self) -> None:
        """Two of ALF's names that become one here would take each other's bindings."""
        uses = [(b, b.scope, b.name) for b in self.bindings if b.parameter]
        for binding in self.bindings:
            uses += [(binding, each.scope, each.name) for each in references(binding.value)]
        for theirs, ours in _NAMES.items():
            taken = {scope for _, scope, name in uses if _bare(name) == ours}
            if not any(b.parameter and _bare(b.name) in (theirs, ours) for b in self.bindings):
                continue
            for binding, scope, name in uses if taken else ():
                if _is_alfs(name, [theirs]) and (not scope or taken & {scope, ""}):
                    advice = f" Both are {ours} here, so give each a scope of its own."
                    self._refuse(binding, f"{theirs} beside {ours}", advice)

    def _our_name(self, binding: Binding, name: str) -> str:
        """Without ALF's modules before it."""
        if _record(name) is not None:
            return name
        bare = _bare(name)
        if bare in _NAMES:
            self._note(binding, f"{_NAMES[bare]} stands in for {bare}.")
        return _NAMES.get(bare) or (bare if bare == "Agent" or _record(bare) else name)

    def _renamed(self, binding: Binding) -> Binding:
        def rename(leaf: Any) -> Any:
            if not isinstance(leaf, Reference):
                return leaf
            return leaf.renamed(self._our_name(binding, leaf.name))

        name = self._our_name(binding, binding.name) if binding.parameter else binding.name
        key = f"{name}.{binding.parameter}"
        name, parameter = _KEYS[key].split(".") if key in _KEYS else (name, binding.parameter)
        value = map_leaves(rename, binding.value)
        return dataclasses.replace(binding, name=name, parameter=parameter, value=value)

    def _unwrap_agent(self) -> None:
        """ALF's `Agent` holds an algorithm, and an optimizer for whatever has none of its own."""
        own = [b for b in self.bindings if b.parameter and _is_alfs(b.name, ["Agent"])]
        chosen, choice = self._value(_ALGORITHM), self._last(_ALGORITHM)
        inner = self._value("Agent.rl_algorithm_cls") or Reference("ActorCriticAlgorithm", False)
        optimizer = self._last("Agent.optimizer")
        for binding in own:
            if binding.key not in ("Agent.rl_algorithm_cls", "Agent.optimizer"):
                self._refuse(binding, binding.key)
        dropped = [*own, *(b for b in self.bindings if b.key == _ALGORITHM and b is not choice)]
        is_agent = isinstance(chosen, Reference) and _is_alfs(chosen.name, ["Agent"])
        if not is_agent and (idle := self._last("Agent.rl_algorithm_cls")) and choice:
            problem = f"{idle.key} has no effect, since {_ALGORITHM} is not @Agent."
            if self.bindings.index(idle) < self.bindings.index(choice):
                self._note(idle, problem)
            else:
                self._problems.append(f"{idle.where}: {problem}")
        if is_agent and choice is not None:
            dropped.append(choice)
            chosen, named_at = inner, self._last("Agent.rl_algorithm_cls") or choice
            self.bindings.append(dataclasses.replace(choice, value=chosen, where=named_at.where))
        self.bindings = [b for b in self.bindings if not any(b is other for other in dropped)]
        record = isinstance(chosen, Reference) and _record(chosen.name)
        if record and record.name == "PPOAlgorithm":  # In ALF it is an ActorCriticAlgorithm.
            self.bindings = [
                dataclasses.replace(b, name=record.name) if b.name == "ActorCriticAlgorithm" else b
                for b in self.bindings
            ]
        if record and optimizer:
            self.bindings += self._optimizers(record, optimizer)

    def _optimizers(self, record: Any, given: Binding) -> Iterator[Binding]:
        names = [name for name in gin_names.parameters(record) if name.endswith("optimizer")]
        unset = [name for name in names if not self._last(f"{record.name}.{name}")]
        if not names:
            self._refuse(given, f"Agent.optimizer for {record.name}", " It takes no optimizer.")
        elif not unset:
            self._note(given, f"Agent.optimizer has no effect: {record.name} has all its own.")
        elif len(unset) > 1:
            self._note(given, f"each of {', '.join(unset)} is an Agent.optimizer of its own.")
        for name in unset:
            yield Binding("", record.name, name, given.value, given.where)

    def _keep_pace_of_targets(self) -> None:
        """A period that was chosen for ALF's tau would all but freeze the targets under ours."""
        for name in ("SacAlgorithm", "DdpgAlgorithm"):
            period, key = self._last(f"{name}.target_update_period"), f"{name}.target_update_tau"
            if period and not self._last(key):
                self._note(period, f"{key} is ALF's {_TAU}, to suit the period.")
                self.bindings.append(Binding("", name, "target_update_tau", _TAU, period.where))

    def _fit_exploration(self) -> None:
        """ALF's SAC calls `calc_default_target_entropy` unasked, and its noise has other units."""
        function, key = "calc_default_target_entropy", "SacAlgorithm.target_entropy"
        chosen, share = self._value(_ALGORITHM), self._last(f"{function}.min_prob")
        is_sac = isinstance(chosen, Reference) and _bare(chosen.name) == "SacAlgorithm"
        if share and is_sac and not self._last(key):
            self._note(share, f"{key} is @{function}, as in ALF.")
            value = Reference(function, False)
            self.bindings.append(Binding("", "SacAlgorithm", "target_entropy", value, share.where))
        if noise := self._last("DdpgAlgorithm.ou_stddev"):
            self._note(noise, f"{noise.key} is for actions scaled to run from -1 to 1.")

    def _has_effect(self, binding: Binding) -> bool:
        record = _record(binding.name) if binding.parameter in _LABELS else None
        is_label = record is not None and binding.parameter not in gin_names.parameters(record)
        if (
            is_label
            or binding.key in _WITHOUT_EFFECT
            or binding.value in _USUAL.get(binding.key, ())
        ):
            self._note(binding, f"{binding.key} has no effect here.")
            return False
        return True

    def _fitted(self, binding: Binding) -> Binding:
        """In the form that the parameter takes here. What has no place is noted as a problem."""
        for each in references(binding.value):
            if not _record(each.name):
                self._refuse(binding, to_text(each), _suggest(_bare(each.name), gin_names.BUILT_IN))
        if not binding.parameter:
            return binding
        if (record := _record(binding.name)) is None:
            self._refuse(binding, binding.name, _suggest(binding.name, gin_names.BUILT_IN))
            return binding
        known, name, value = gin_names.parameters(record), binding.parameter, binding.value
        if name in known:
            is_flag = known[name].annotation in (bool, "bool", bool | None) and value in (0, 1)
            return dataclasses.replace(binding, value=bool(value)) if is_flag else binding
        stem = name.removesuffix("_ctor").removesuffix("_cls")
        is_q = isinstance(value, Reference) and _bare(value.name) == "QNetwork"
        stem = "q_network" if stem == "critic_network" and is_q else stem
        ctors = known.keys() & {f"{stem}_ctor", f"{stem}_cls"}
        if ctors and isinstance(value, Reference):  # Older files pass networks that are built.
            return dataclasses.replace(binding, parameter=ctors.pop(), value=value.deferred())
        if all(p.kind is not inspect.Parameter.VAR_KEYWORD for p in known.values()):
            self._refuse(binding, f"{binding.name}.{name}", _suggest(name, known))
        return binding
