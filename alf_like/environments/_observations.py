"""Stores an environment's observations, and holds them to its space."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optree

from alf_like.core import _rules
from alf_like.core._table import as_array
from alf_like.core.errors import TrainingError
from alf_like.core.nest import Nest, flatten
from alf_like.environments._spaces import Interface, Leaf

_log = logging.getLogger(__name__)


class _Part:
    """A leaf of the space, at `path` in an observation, and the array that holds its rows."""

    def __init__(self, path: tuple[Any, ...], leaf: Leaf, array: np.ndarray) -> None:
        self.path, self.leaf, self.array = path, leaf, array
        self.name = "observation" + "".join(f"[{key!r}]" for key in path)
        self.start = leaf.low if leaf.kind != "Box" and leaf.low.any() else None
        self.dtype = np.dtype(leaf.dtype) if leaf.kind == "Box" else array.dtype
        self.is_whole = self.dtype.kind != "f"

    def tests(self, passes: np.ndarray) -> Iterator[Callable[[], Any]]:
        """Each notes in `passes` which stored values pass it. None repeats what the type ensures.

        The bounds of floats go unchecked, since many environments overstep them by design.
        """
        array, spec = self.array, self.leaf.spec
        if not self.is_whole:
            yield functools.partial(np.isfinite, array, passes)
            return
        ends = (
            (0, 1) if self.dtype == bool else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        )
        bounds = {np.greater_equal: spec.minimum, np.less_equal: spec.maximum}
        for (compare, bound), end in zip(bounds.items(), ends):
            if np.any(bound != end):
                yield functools.partial(compare, array, np.array(bound, array.dtype), passes)


class Observations:
    """`write(row, observation)` stores one in `arrays`, and `check()` follows the batch's last.

    Args:
        place: Says, for an error, who gave a row's observation and when.
        batch: Who gives all rows at once, with the row `...`, if `write` takes them so.
    """

    def __init__(
        self,
        interface: Interface,
        arrays: Nest,
        place: Callable[[int], str],
        batch: str | None = None,
    ) -> None:
        paths, leaves, _ = optree.tree_flatten_with_path(interface.observation_space)
        self._parts = list(map(_Part, paths, leaves, flatten(arrays)))
        self._place, self._batch = place, batch
        self._only_warns, self._has_warned = _rules.version() < 2, False
        self._tests = []
        for part in self._parts:
            # Searching bytes for a zero takes far less time than any NumPy reduction.
            flags = bytearray(part.array.size)
            passes = np.ndarray(part.array.shape, bool, flags)
            self._tests += [(test, flags, part) for test in part.tests(passes)]
        first = self._parts[0]
        is_plain = not (first.path or batch) and first.start is None
        self.write = self._plain_writer(first) if is_plain else self._write

    def _plain_writer(self, part: _Part) -> Callable[[Any, Any], None]:
        rows = [part.array[row, ...] for row in range(len(part.array))]
        shape, dtype, write = part.leaf.low.shape, np.dtype(part.leaf.dtype), self._write

        def write_array(row: int, observation: Any) -> None:
            """The usual case, in which nothing is nested and nothing is lost in storing."""
            is_array = type(observation) is np.ndarray
            if is_array and observation.shape == shape and observation.dtype is dtype:
                rows[row][...] = observation
            else:
                write(row, observation)

        return write_array

    def _write(self, row: Any, observation: Any) -> None:
        batch = self._batch
        for part in self._parts:
            value, shape = observation, part.array.shape if batch else part.leaf.low.shape
            try:
                for key in part.path:
                    value = value[key]
                if type(value) is not np.ndarray:
                    value = np.asarray(value) if type(value) is int else as_array(value)
                if value.shape != shape:
                    raise ValueError(f"its shape is {value.shape}")
                if value.dtype is not part.dtype:
                    value = self._converted(part, row, value)
                part.array[row] = value if part.start is None else value - part.start
            except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
                who = batch or self._place(row)
                raise TrainingError(
                    f"{part.name} does not fit the environment's observation space, which has an "
                    f"array of shape {shape} there, as {who} gave it ({type(error).__name__}: "
                    f"{error})."
                ) from None

    def _converted(self, part: _Part, row: Any, value: np.ndarray) -> np.ndarray:
        """In the space's type, if that is of whole numbers and so might not hold `value`."""
        if not part.is_whole or np.can_cast(value.dtype, part.dtype):
            return value
        value = value if value.dtype.kind in "biuf" else value.astype(float)
        with np.errstate(invalid="ignore"):
            converted = value.astype(part.dtype)
        if not np.count_nonzero(is_lost := converted != value):
            return converted
        index = np.unravel_index(is_lost.argmax(), value.shape)
        self._refuse(part, value[index], *(index if self._batch else (row, *index)))
        return value

    def check(self) -> None:
        for test, flags, part in self._tests:
            test()
            if 0 in flags:
                index = np.unravel_index(flags.index(0), part.array.shape)
                start = 0 if part.start is None else part.start[index[1:]]
                self._refuse(part, part.array[index] + start, *index)

    def _refuse(self, part: _Part, value: Any, row: Any, *index: Any) -> None:
        element = f" in element {list(map(int, index))}" if index else ""
        if not part.is_whole:
            name = f" {'/'.join(map(str, part.path))!r}" if part.path else ""
            raise TrainingError(
                f"{self._place(row)} gave a non-finite observation{name}: {value}{element}, where "
                f"its space is {part.leaf}. Give numbers that float32 can hold."
            )
        low, high = int(part.leaf.low[index]), int(part.leaf.high[index])
        message = (
            f"{self._place(row)} gave {value!s}{element} of its {part.name}, where its space, "
            f"{part.leaf}, has the whole numbers from {low} to {high}. Correct the value, or "
            "declare an observation_space that holds it."
        )
        if not self._only_warns:
            raise TrainingError(message)
        if not self._has_warned:
            self._has_warned = True
            _log.warning("%s This run began before that was checked, so it goes on.", message)
