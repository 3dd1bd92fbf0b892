"""The base classes. An algorithm holds weights and maths; the platform does the rest."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from alf_like.algorithms._protocols import Attachments
from alf_like.algorithms.intrinsic_reward import IntrinsicReward, IntrinsicRewardCtor, attach
from alf_like.core._configurable import using_defaults
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten
from alf_like.core.time_step import AlgStep, EpisodeLayout, Experience, LossInfo, TimeStep, Window
from alf_like.core.timing import record_time
from alf_like.data.unroll import Unroll
from alf_like.optimizers._assignment import Declaration
from alf_like.optimizers.optimizer import Optimizer

_STEPS_FOR_A_MEMORY = 16


class Algorithm(nn.Module):
    """What all algorithms share. Derive from `OnPolicyAlgorithm` or `OffPolicyAlgorithm`.

    Attributes:
        defaults: Values for gin parameters, named `Configurable.parameter`, that apply when the
            user sets none. A subclass adds to those of its parents.
        window: The steps that `train_step` needs from replay.
        episode_layout: With one, replay stores an episode's constants once, or draws episodes.
        random_initial_actions: Whether the initial collection takes uniformly random actions.
        plays_games: Whether it knows that, in a two-player game, each reward is the mover's.
        needs_a_phase: Whether, as a child of another, it is frozen unless a `Phase` names it.
        is_on_policy: Whether it trains on its newest steps alone, as those of its present policy.
        corrects_for_lag: Whether, even so, older weights may collect them asynchronously.
        takes_structured_actions: Whether `action_spec` may be a nest, for a Dict or Tuple space.
        uses_global_state: Whether, with several agents, its observation is to have a
            `global_state`. Its actions must not depend on that, which is zeros in a loaded policy.
        only_imitates: Whether it ignores rewards, and so needs recorded episodes.
        num_environments: How many a run trains on, which `env_id` numbers. An actor has only some.
        closing_results: Words for evaluation results, by tag. `train` ends with the first it has.
        closing_command: The command, with its flags, that `train` suggests for a finished run.
    """

    defaults: dict[str, Any] = {}
    window = Window()
    episode_layout: EpisodeLayout | None = None
    random_initial_actions = False
    plays_games = False
    needs_a_phase = False
    is_on_policy = False
    corrects_for_lag = False
    takes_structured_actions = False
    uses_global_state = False
    only_imitates = False
    num_environments = 1
    closing_results = {"Metrics/AverageReturn": "an evaluation return of {:,.1f}"}
    closing_command = "play --render"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        merged: dict[str, Any] = {}
        for parent in reversed(cls.__mro__):
            merged |= vars(parent).get("defaults", {})
        cls.defaults = merged
        if "__init__" in vars(cls):
            construct = cls.__init__

            @functools.wraps(construct)
            def with_defaults(self: Algorithm, *args: Any, **kwargs: Any) -> None:
                with using_defaults(type(self).defaults):
                    construct(self, *args, **kwargs)

            cls.__init__ = with_defaults  # type: ignore[method-assign]

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        super().__init__()
        self.observation_spec = observation_spec
        self.action_spec = action_spec
        self._declarations: list[Declaration] = []
        self._declared_state: list[str] = []
        self._has_extra_step = False
        self._attachments: Attachments | None = None

    # What an algorithm declares.

    def add_optimizer(
        self,
        optimizer: Optimizer,
        members: Sequence[nn.Module | nn.Parameter] | None = None,
        *,
        losses: Sequence[str] | None = None,
        period: int = 1,
        name: str | None = None,
    ) -> None:
        """Have `optimizer` move the parameters of `members` against the sum of the named `losses`.

        Without `members` or `losses`, it takes those that no other optimizer has. It steps on
        every `period`-th update. `name`, by default that of its first loss, is for the logs.
        """
        if why := Optimizer._why_not(optimizer):
            raise ConfigError(f"add_optimizer's `optimizer` {why}")
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"add_optimizer takes a built optimizer from alf_like.optimizers, such as "
                f"Adam(lr=1e-3), not {optimizer!r}."
            )
        if isinstance(members, nn.Module | nn.Parameter):
            members = [members]
        names = None if losses is None else (losses,) if isinstance(losses, str) else tuple(losses)
        name = name or (names[0] if names else "main")
        members = None if members is None else list(members)
        self._declarations.append(Declaration(name, optimizer, self, members, names, period))

    def declare_state(self, *names: str) -> None:
        """Save these attributes, which hold plain Python or NumPy data, in checkpoints."""
        self._declared_state.extend(names)

    def use_window(self, window: Window) -> None:
        """Set `window`. With a recurrent state, the defaults become fewer and longer windows."""
        self.window = window
        if flatten(self.initial_state(1)) and window.num_trained < _STEPS_FOR_A_MEMORY:
            length, key = _STEPS_FOR_A_MEMORY + window.bootstraps, "TrainerConfig.mini_batch_size"
            self.window = dataclasses.replace(window, length=length)
            self.defaults = self.defaults | {key: max(16, self.defaults.get(key, 0) // 8)}

    def use_intrinsic_reward(self, ctor: IntrinsicRewardCtor | None) -> None:
        """Train on rewards with the bonus of the module that `ctor` builds. Set `window` first."""
        if ctor is not None:
            window = self.window
            attach(ctor, self)
            self._has_extra_step = self.window != window

    def without_extra_step(self, batch: Experience) -> Experience:
        """Without the step at its end that only the loss of an intrinsic reward needs, if any."""
        return batch.steps(stop=-1) if self._has_extra_step else batch

    def initial_state(self, batch_size: int) -> Nest:
        """The recurrent state at the start of an episode: a nest of `[batch_size, ...]`."""
        return ()

    # What an algorithm computes.

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        """Choose actions for a batch `[B, ...]` of time steps, in training."""
        raise NotImplementedError(f"{type(self).__name__} must define rollout_step")

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        """Choose greedy actions, for evaluation. By default it acts as in training."""
        return self.rollout_step(time_step, state)

    def predict_value(self, time_step: TimeStep, state: Nest) -> Tensor | None:
        """V(s), or Q(s, greedy action), as `[B]`. None if the algorithm has no value function."""
        return None

    def preprocess_experience(self, experience: Experience) -> Experience:
        """Add returns or advantages to the `rollout_info` of a whole unroll."""
        return experience

    def prepare_batch(self, batch: Experience) -> Experience:
        """Refresh a batch from replay. It is never compiled, so any Python may run here."""
        return batch

    def train_step(self, batch: Experience) -> LossInfo:
        """The losses for a batch `[T, B, ...]`."""
        raise NotImplementedError(f"{type(self).__name__} must define train_step")

    def should_stop_updates(self, batch: Experience, info: LossInfo) -> Tensor | None:
        """A 0-d bool. If true, no optimizer steps on this `info`, or later in this iteration."""
        return None

    def after_update(self) -> None:
        """Runs after the optimizers, as part of the update. Move target networks here."""

    def tuned_values(self) -> dict[str, Tensor]:
        """Scalars that follow from the weights alone, for schedulers to follow as `values/...`."""
        return {}

    def summarize_rollout(self, experience: Experience) -> None:
        """Call `alf_like.summary` on an unroll. Runs when summaries are due."""

    def after_train_iter(
        self, experience: Experience, rollout_info: Nest = None
    ) -> LossInfo | None:
        """Runs, uncompiled, at the end of each iteration. Losses that it returns are trained on.

        With `unroll_with_grad`, `rollout_info` is `[T, B, ...]` and carries gradients.
        """
        return None

    # One iteration, which the trainer calls again and again.

    def train_iter(self) -> int:
        """Collect and train once. Returns the number of samples trained on."""
        raise NotImplementedError("derive from OnPolicyAlgorithm or OffPolicyAlgorithm")

    def unroll(self) -> Unroll:
        """Step every environment `unroll_length` times."""
        return self._attached.unroll()

    def train_from_unroll(self, unroll: Unroll | Experience) -> int:
        """`preprocess_experience`, and one update on the result."""
        return self._attached.train_from_unroll(unroll)

    def finish_iteration(self, unroll: Unroll) -> None:
        """Run `summarize_rollout` and `after_train_iter`, and train on what the latter returns."""
        self._attached.finish_iteration(unroll)

    @property
    def _attached(self) -> Attachments:
        if self._attachments is None:
            raise RuntimeError("an algorithm trains under a trainer: see alf_like.train")
        return self._attachments

    @property
    def _intrinsic_reward(self) -> IntrinsicReward | None:
        module = self._modules.get("intrinsic_reward")
        return module if isinstance(module, IntrinsicReward) else None

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Algorithm, method)


class OnPolicyAlgorithm(Algorithm):
    """Takes one update on each unroll."""

    is_on_policy = True
    defaults = {"create_environment.num_parallel_environments": 8}

    def train_iter(self) -> int:
        with record_time("time/unroll"):
            unroll = self.unroll()
        with record_time("time/train"):
            num_samples = self.train_from_unroll(unroll)
        with record_time("time/after_train_iter"):
            self.finish_iteration(unroll)
        return num_samples


class OffPolicyAlgorithm(Algorithm):
    """Adds each unroll to a replay buffer, and trains from that."""

    defaults = {"TrainerConfig.unroll_length": 1}

    def train_iter(self) -> int:
        if self.is_offline:
            with record_time("time/train"):
                return self.train_from_replay_buffer()
        self.collect_initial_steps()
        with record_time("time/unroll"):
            unroll = self.unroll()
            self.observe_for_replay(unroll)
        with record_time("time/train"):
            num_samples = self.train_from_replay_buffer()
        with record_time("time/after_train_iter"):
            self.finish_iteration(unroll)
        return num_samples

    @property
    def is_offline(self) -> bool:
        """Whether replay now holds `TrainerConfig.offline_data`, and no environment steps."""
        return self._attachments is not None and self._attachments.is_offline

    def collect_initial_steps(self) -> None:
        """Fill replay with `initial_collect_steps`. Does nothing once they are there."""
        attached = self._attached
        while attached.is_in_initial_collection():
            self.observe_for_replay(self.unroll())
            attached.safe_point()

    def observe_for_replay(self, unroll: Unroll) -> None:
        """`preprocess_experience`, and add the result to the replay buffer."""
        self._attached.observe_for_replay(unroll)

    def train_from_replay_buffer(self) -> int:
        """`num_updates_per_train_iter` updates on sampled batches, or epochs over the buffer."""
        return self._attached.train_from_replay_buffer()
