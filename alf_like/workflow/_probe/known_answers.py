"""Trains on each tiny task until its known answer holds, and says what a wrong one points to.

Values are compared between the two cues, which takes out any bonus that both earn, as for entropy.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alf_like._runtime.agent import weights_sha256
from alf_like.core._streams import isolated_streams
from alf_like.networks import TargetNetwork
from alf_like.workflow._loading import Loaded
from alf_like.workflow._probe.subject import GAMMA, Subject, scratch
from alf_like.workflow._probe.tasks import NUM_CUES, NUM_STEPS, merit, observation
from alf_like.workflow._probe.verdicts import Failed, Skipped, StopTraining
from alf_like.workflow.policy import Policy

_NUM_LOOKS = 100
_STEADY_LOOKS = 8  # An answer has to hold for this many, so that passing through it does not count.
_CLEAR_MERIT = 0.3


def _values(policy: Policy, cue: int, steps: Sequence[int]) -> np.ndarray:
    policy.reset()
    found = []
    for seen in (observation(cue, step) for step in steps):
        try:
            found.append(policy.value(seen))
        except NotImplementedError:
            raise Skipped("the algorithm has no predict_value") from None
        policy.act(seen)
    return np.array(found)


def _gaps(*steps: int) -> Callable[[Policy], np.ndarray]:
    return lambda policy: _values(policy, 1, steps) - _values(policy, 0, steps)


def _merits(policy: Policy, is_hidden: bool = False) -> np.ndarray:
    found = []
    for cue in range(NUM_CUES):
        policy.reset()
        action = policy.act(observation(cue, 0))
        found.append(merit(cue, policy.act(observation(None, 1)) if is_hidden else action))
    return np.array(found)


@dataclasses.dataclass(frozen=True)
class _Seen:
    """`unmoved` names the target networks whose weights have never changed."""

    found: np.ndarray
    unmoved: list[str]
    has_targets: bool
    has_moved: bool

    def is_near(self, *values: float, within: float = 0.2) -> bool:
        return bool(np.abs(self.found - values).max() <= within)


_WRONG_STEP = "action[t] earns reward[t + 1], and discount[t + 1] weighs the value of step t + 1"


def _frozen_target(seen: _Seen) -> str | None:
    if not seen.unmoved:
        return None
    return (
        f"The target network '{seen.unmoved[0]}' never moves. Call its update() in after_update, "
        "and check its tau and period."
    )


def _why_constant(seen: _Seen) -> str:
    if seen.is_near(0):
        return f"The target is probably off by one step, and has the reward before: {_WRONG_STEP}."
    if seen.found[0] > 1.2 and not seen.unmoved:
        return (
            "The target probably goes on past a true ending. Multiply the next value by the "
            f"discount, and check that it is not off by one step: {_WRONG_STEP}."
        )
    return _frozen_target(seen) or (
        "The value loss does not bring the value to its target. Check the loss's sign, that the "
        "target has no gradient, the scale of the rewards, and the learning rate."
    )


def _why_observation(_: _Seen) -> str:
    return (
        "The value does not follow the observation. Check that observations and targets are of the "
        "same step and environment, and that no two shapes broadcast, as [B] and [B, 1] do."
    )


def _why_delayed(seen: _Seen) -> str:
    if seen.is_near(1, 1, 1):
        return "There is probably no discount: multiply the next value by gamma."
    if frozen := _frozen_target(seen):
        return frozen
    if seen.is_near(0, 0, 1) and not seen.has_targets:
        return (
            "The reward does not travel back. A target network may never move, or the target is "
            f"off by one step and takes the value of the same one: {_WRONG_STEP}."
        )
    return f"The target is probably off by one step, or is discounted too often: {_WRONG_STEP}."


def _why_action(seen: _Seen) -> str:
    if seen.found.max() <= 0:
        return (
            "It takes the worst actions, so the policy gradient's sign is probably flipped. A loss "
            "is minimised: it needs minus the advantage or the value, and acting takes the argmax."
        )
    return (
        "The policy does not follow the reward. Check that its loss has the action that was taken "
        f"({_WRONG_STEP}), that an optimizer follows that loss, and that predict_step is greedy."
    )


def _why_time_limit(seen: _Seen) -> str:
    if frozen := _frozen_target(seen):
        return frozen
    if seen.found[0] > 1 / (1 - GAMMA):
        return "The return probably runs on into the next episode. Stop it where `valid` is false."
    if seen.is_near(1 / (1 - GAMMA / 2), within=0.25):
        return (
            "A time limit is probably treated as an ending. It is LAST with discount 1: bootstrap "
            "by `discount`, not by is_last()."
        )
    return (
        "The value stays too low. It may only be slow: check the learning rate, and how often a "
        "target moves."
    )


def _why_memory(_: _Seen) -> str:
    return (
        "The memory does not carry the cue. Return the new state from rollout_step and "
        "predict_step, train from batch.initial_state with the step types, and use windows "
        "(mini_batch_length) that span several steps."
    )


@dataclasses.dataclass(frozen=True)
class _KnownAnswer:
    """Without `answer`, the measure is the merit of each cue's action."""

    what: str
    measure: Callable[[Policy], np.ndarray]
    diagnose: Callable[[_Seen], str]
    answer: tuple[float, ...] | None = None
    tolerance: float = 0.1
    needs_discount: bool = False

    def holds(self, looks: np.ndarray) -> bool:
        if self.answer is None:
            return bool((looks > _CLEAR_MERIT).all())
        # Each half by its mean, since a constant learning rate leaves noise.
        means = [half.mean(0) for half in np.array_split(looks, 2)]
        return bool(np.abs(np.array(means) - self.answer).max() <= self.tolerance)

    def describe(self, found: np.ndarray) -> str:
        if self.answer is None:
            return f"{(found > _CLEAR_MERIT).sum()} of {len(found)} cues get the right action"
        ours, right = (", ".join(f"{v:.2f}" for v in values) for values in (found, self.answer))
        return f"{self.what}: {ours}, for {right}"


_DISCOUNTED = tuple(GAMMA**left for left in reversed(range(NUM_STEPS)))
ANSWERS = {
    "constant": _KnownAnswer("value", lambda policy: _values(policy, 0, [0]), _why_constant, (1,)),
    "observation": _KnownAnswer("gap in value", _gaps(0), _why_observation, (1,)),
    "delayed": _KnownAnswer(
        "gaps in value", _gaps(*range(NUM_STEPS)), _why_delayed, _DISCOUNTED, 0.1, True
    ),
    "action": _KnownAnswer("", _merits, _why_action),
    "time_limit": _KnownAnswer(
        "gap in value", _gaps(0), _why_time_limit, (1 / (1 - GAMMA),), 0.15, True
    ),
    "memory": _KnownAnswer("", lambda policy: _merits(policy, is_hidden=True), _why_memory),
}


def _digests(algorithm: Any) -> dict[str, str]:
    """Of the whole algorithm, under '', and of each target network."""
    targets = {n: m for n, m in algorithm.named_modules() if isinstance(m, TargetNetwork)}
    named = ({"": algorithm} | targets).items()
    return {n: weights_sha256({"weights": dict(m.named_parameters())}) for n, m in named}


def check(subject: Subject, task: str) -> str:
    """What was measured. Raises `Failed` or `Skipped`."""
    known = ANSWERS[task]
    if subject.obstacle:
        raise Skipped(f"the tiny tasks do not suit it ({subject.obstacle})")
    if task == "memory" and not subject.has_memory:
        raise Skipped("no network has one")
    if known.needs_discount and not subject.knows_discount:
        raise Skipped("gin has no parameter `gamma` or `discount` of it to set")
    looks: list[np.ndarray] = []
    digests: list[dict[str, str]] = []
    interval = max(1, subject.iterations // _NUM_LOOKS)

    def look(trainer: Any) -> None:
        if trainer.progress.iteration % interval and digests:
            return
        digests.append(_digests(trainer.algorithm))
        with isolated_streams():
            loaded = Loaded(trainer._parts.agent, trainer.config, 0, trainer._session.record)
            looks.append(known.measure(Policy(loaded)))
        if len(looks) >= _STEADY_LOOKS and known.holds(np.array(looks[-_STEADY_LOOKS:])):
            raise StopTraining

    with scratch() as root, contextlib.suppress(StopTraining):
        subject.train(task, root, look, num_iterations=subject.iterations)
    recent = np.array(looks[-_STEADY_LOOKS:])
    measured = known.describe(recent.mean(0))
    same = [name for name, digest in digests[0].items() if digests[-1][name] == digest]
    seen = _Seen(recent.mean(0), list(filter(None, same)), len(digests[0]) > 1, "" not in same)
    if known.holds(recent):
        return measured
    if not seen.has_moved:
        raise Failed(measured, "No weight changes. Check the optimizers' rates and their losses.")
    raise Failed(measured, known.diagnose(seen))
