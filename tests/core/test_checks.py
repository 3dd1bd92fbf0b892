import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pytest

from alf_like.core.checks import BadValue, Count, Fraction, Positive, PositiveCount, checked
from alf_like.core.hyperparameter import ScheduledFraction
from alf_like.core.schedulers import LinearScheduler, Progress, Scheduler

RISING = LinearScheduler("iterations", [(0, 0.5), (9, 2.0)])


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (1e6, Count, 1_000_000),
        (np.int64(3), int, 3),
        (2**62 + 1, int, 2**62 + 1),
        (1.0, int | float, 1.0),
        (None, PositiveCount | None, None),
        (0, Fraction, 0),
        (1.0, Fraction, 1.0),
        ((64.0, 32), Sequence[PositiveCount], (64, 32)),
        ([2.0, 0.5], tuple[int, float], (2, 0.5)),
        ("auto", Literal["auto"] | bool, "auto"),
        (LinearScheduler, Callable[..., Scheduler], LinearScheduler),
        (RISING, float | Scheduler, RISING),
        ("anything", Any, "anything"),
        ("unannotated", None, "unannotated"),
    ],
)
def test_a_value_that_fits_comes_back_with_the_type_asked_for(value, annotation, expected):
    assert repr(checked(value, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        (1.5, Count, "a whole number, not 1.5."),
        (np.float32(1.5), int, "a whole number"),
        (True, int, "a whole number, not True."),
        (math.inf, int, "a whole number, not inf."),
        pytest.param(10**400, Count, "a whole number", id="huge count"),
        pytest.param(10**400, Positive, "a number", id="huge number"),
        (b"3", int, "a whole number, not b'3'."),
        (None, Count, "a whole number, not None."),
        (math.nan, float, "a number, not nan."),
        ("0.1", float, "a number, not '0.1'."),
        (1, bool, "True or False, not 1."),
        (1, Literal[True], "True, not 1."),
        (3, str | None, "text in quotes or None, not 3."),
        (0, Positive, "above 0, not 0."),
        (-1, Count | None, "at least 0, not -1."),
        (1.01, Fraction, "from 0 to 1, not 1.01."),
        (RISING, ScheduledFraction, "from 0 to 1, not 2.0."),
        (64, Sequence[int], "a list (each item a whole number), not 64."),
        ("ab", Sequence[str], "a list"),
        ([1, 0], Sequence[PositiveCount], "at least 1, not 0."),
        ((1,), tuple[float, float], "(a number, a number)"),
        ([], Mapping[str, Any], "a dictionary, not []."),
        ("relu", Callable[[int], int], "a function or class (written @name), not 'relu'."),
        (LinearScheduler, Scheduler, "a built Scheduler (written @Name()), not @LinearScheduler."),
        (RISING, Callable[..., Scheduler], "(written @Name), not @LinearScheduler()."),
        (Progress, Callable[..., Scheduler], "a class of Scheduler"),
        ("cpi", Literal["cpu", "cuda"], "Did you mean 'cpu'?"),
    ],
)
def test_a_value_that_does_not_fit_is_told_what_would(value, annotation, message):
    with pytest.raises(BadValue) as error:
        checked(value, annotation)
    assert message in str(error.value)
