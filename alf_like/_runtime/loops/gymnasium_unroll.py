"""An unroll of Gymnasium environments in which, but for the guard, only their own Python runs."""

import ctypes
import sys
from ctypes import py_object
from typing import TypeGuard

import numpy as np

from alf_like._capture.step import Captured
from alf_like._runtime.actor import Actor
from alf_like._runtime.loops.plan import Plan
from alf_like.core.time_step import StepType
from alf_like.data.unroll import Unroll
from alf_like.environments._api import name_wrong_api
from alf_like.environments._batches.in_process import LARGEST_REWARD
from alf_like.environments._batches.local import USUAL_REWARDS, LocalEnvironment
from alf_like.environments._spaces import Leaf
from alf_like.environments.batched import BatchedEnvironment

_FUNCTIONS = (
    "PyObject_Vectorcall Py_DecRef PyObject_IsTrue PyLong_FromLong PyFloat_AsDouble PyTuple_Size "
    "PyTuple_GetItem PyList_GetItem PyDict_GetItem PyErr_Occurred"
)
_HAS_USUAL_OBJECTS = sys.implementation.name == "cpython" and object.__basicsize__ == 16


def _is_real(leaf: object) -> bool:
    if not isinstance(leaf, Leaf) or leaf.kind != "Box":
        return False
    return leaf.dtype in ("float32", "float64") and leaf.low.ndim > 0 and leaf.low.size > 0


def is_suitable(environment: BatchedEnvironment) -> TypeGuard[LocalEnvironment]:
    """With images or nested values, the time goes elsewhere."""
    interface, action = environment._interface, environment._interface.action_space
    return (
        _HAS_USUAL_OBJECTS
        and type(environment) is LocalEnvironment
        and _is_real(interface.observation_space)
        and (getattr(action, "kind", None) == "Discrete" or _is_real(action))
        and not (interface.info_keys or interface.reward_shape)
    )


class GymnasiumUnroll:
    def __init__(
        self,
        acting: Captured,
        actor: Actor,
        environment: LocalEnvironment,
        unroll: Unroll,
        first_id: int,
    ) -> None:
        self._graphs, self._length = acting.graphs, unroll.length
        interface, table = environment._interface, environment._table
        observation, action = interface.observation_space, interface.action_space
        is_box = action.kind == "Box"
        axes = (*action.centre_and_radius, action.low, action.high)
        functions = (getattr(ctypes.pythonapi, name) for name in _FUNCTIONS.split())
        self._counts = np.zeros(2, np.int64)
        fields = {
            "python": np.array(
                [ctypes.cast(f, ctypes.c_void_p).value for f in functions], np.int64
            ),
            "counts": self._counts,
            "batch_size": environment.batch_size,
            # The actor's side.
            "unroll": unroll._table.bytes[-unroll.length - 1 :],
            "actor_row": actor.row,
            "actor_step_bytes": actor.row.shape[1],
            "history": len(actor.table.bytes) - 1,
            "action": actor.action,
            "action_bytes": actor.action[0].nbytes,
            "env_id": actor.table.arrays.time_step.env_id[-1],
            "first_id": first_id,
            # The environments' side.
            "time_steps": table.bytes,
            "step_bytes": table.bytes.shape[1],
            "used_bytes": table.used_bytes,
            **{n: getattr(table.arrays, n) for n in ("step_type", "reward", "observation")},
            "prev_action": table.arrays.prev_action,
            "has_ended": environment._has_ended,
            "returns": environment._returns,
            "lengths": environment._lengths,
            "steps": py_object(environment.steps),
            "note_step": py_object(environment.note_step),
            "reset_row": py_object(environment.reset_row),
            "check_observations": py_object(environment._check_observations),
            # The spaces.
            "first_action": 0 if is_box else int(action.low),
            "action_size": action.low.size if is_box else 0,
            "action_axes": np.stack([axis.ravel() for axis in axes], 1).astype(float),
            "has_wide_actions": action.dtype == "float64",
            "new_action": py_object(np.zeros(action.low.shape, action.dtype).copy),
            "observation_dtype": py_object(np.dtype(observation.dtype)),
            "has_wide_observations": observation.dtype == "float64",
            "observation_shape": np.array(observation.low.shape, np.int64),
            "observation_rank": observation.low.ndim,
            "observation_size": observation.low.size,
            # What an ordinary step consists of.
            "tuple_type": py_object(tuple),
            "array_type": py_object(np.ndarray),
            "dict_type": py_object(dict),
            "reward_types": py_object((*USUAL_REWARDS, float)),
            "largest_reward": np.array([LARGEST_REWARD]),
            "falses": py_object((np.False_, False)),
            "success_key": py_object("is_success"),
            "mid": int(StepType.MID),
        }
        self._plan = Plan("gymnasium_unroll.cpp", fields, 4)

    def run(self, first: int) -> tuple[int, int]:
        """Make rows from `first` on, perhaps none. Returns the numbers of rows and of steps."""
        if (graph := self._graphs.native(None)) is None:
            return 0, 0
        has_changed = graph.watch.changed
        try:
            fault = self._plan.run(graph.entry_address, id(has_changed), first, self._length)
        except Exception as error:
            name_wrong_api(error, "step")
            raise
        num_rows, num_steps = self._counts.tolist()
        self._graphs.note_calls(None, num_rows, fault)
        return num_rows, num_steps
