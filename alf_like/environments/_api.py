"""Calls to Gymnasium's API: names the mistake when `reset` or `step` is not as it should be."""

import numbers
import re
import traceback
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from alf_like.core.errors import TrainingError

_RULES = {
    "reset": "Gymnasium's is `reset(self, *, seed=None, options=None)`, and returns (observation, "
    "info). In the old Gym API it took no seed and returned only the observation: add both "
    "arguments, call `super().reset(seed=seed)`, and return `observation, {}`.",
    "step": "Gymnasium's returns (observation, reward, terminated, truncated, info). The old Gym "
    "API had one `done` for the two flags: return `observation, reward, done, False, info`, or set "
    "`truncated` instead where the episode ends by a time limit.",
}
_ABOUT_UNPACKING = re.compile(r"values to unpack|cannot unpack non-iterable")
_ABOUT_ARGUMENTS = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'")
_CALLERS = re.compile(r"gymnasium\.(core|utils|vector|wrappers)|alf_like\.environments\._batches")


def _wrong(method: str, fault: str) -> TrainingError:
    return TrainingError(f"the environment's `{method}` {fault}. {_RULES[method]}")


def checked_reset(env: Any, seed: Any) -> tuple[Any, Any]:
    """Plain unpacking would take an observation of two numbers for an observation and an `info`."""
    try:
        result = env.reset() if seed is None else env.reset(seed=seed)
    except Exception as error:
        name_wrong_api(error, "reset")
        raise
    if isinstance(result, (tuple, list)) and len(result) == 2:
        observation, info = result
        if type(info) is dict or not (isinstance(info, numbers.Number) or hasattr(info, "shape")):
            return observation, info
    raise _wrong("reset", f"returned {result!r:.60}")


def name_wrong_api(error: Exception, method: str) -> None:
    """Raises a better error if `error` came of how `method` is called or of what it returned.

    Wrappers unpack the result before we see it, and looking afterwards costs a step nothing.
    """
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    module, cause = frame.f_globals.get("__name__", ""), str(error).rstrip(".")
    last = traceback.extract_tb(error.__traceback__)[-1]
    if module == "gymnasium.utils.passive_env_checker" and last.name == "check_obs":
        raise TrainingError(
            f"the observation does not fit the environment's observation space. {cause}."
        ) from None
    if module == "gymnasium.utils.passive_env_checker" or _ABOUT_ARGUMENTS.search(cause):
        raise _wrong(method, f"is not Gymnasium's ({cause})") from None
    if _ABOUT_UNPACKING.search(cause):
        if _CALLERS.match(module):
            raise _wrong(method, f"returned the wrong number of values ({cause})") from None
        if f".{method}(" in (last.line or ""):  # A wrapper of the user's.
            where = f"{last.filename}, line {last.lineno}"
            raise _wrong(method, f"is unpacked wrongly in {where} ({cause})") from None


def skip_spent_checks(env: Any) -> None:
    """Two wrappers of `gymnasium.make` check only the first steps, and then just cost time."""
    while isinstance(env, gymnasium.Wrapper):
        outer, env = env, env.env
        is_pair = (type(outer), type(env)) == (OrderEnforcing, PassiveEnvChecker)
        if is_pair and env.checked_step and getattr(env, "checked_data_reuse", True):
            outer.step = env.env.step  # type: ignore[method-assign]
