"""Reads a search's JSON, and `--seeds`. Nothing is evaluated, and nothing here loads torch."""

import collections
import dataclasses
import json
import math
import os
import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

from alf_like._config.reader import MAX_FILE_BYTES, parse_configuration
from alf_like._config.statements import to_text
from alf_like.core.checks import BadValue, Count, Range, checked
from alf_like.core.errors import ConfigError, _suggest

MOST_TRIALS = 10_000
SEED = "TrainerConfig.random_seed"

_Seed = Annotated[int, Range(0, 2**63)]
_Goal = Literal["max", "min"]
_Few = Annotated[int, Range(1, MOST_TRIALS)]


@dataclasses.dataclass(frozen=True)
class Interval:
    """With two whole numbers as its ends, it holds whole numbers."""

    min: float
    max: float
    log: bool = False

    @property
    def is_whole(self) -> bool:
        return isinstance(self.min, int) and isinstance(self.max, int)

    @property
    def size(self) -> float:
        return self.max - self.min + 1 if self.is_whole else math.inf


Choices = list[str]  # Values as gin text.
Setting = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Space:
    """The fields after `parameters` are the JSON's keys, which are checked against these types."""

    path: str
    parameters: dict[str, Choices | Interval]
    seeds: Sequence[_Seed]
    desc: str = ""
    max_worker_num: _Few = 1
    use_gpu: bool = False
    gpus: Sequence[Count] = (0,)
    search: Literal["grid", "random", "optuna"] = "grid"
    num_settings: _Few = 0
    search_seed: _Seed = 0
    metric: str = ""
    goal: _Goal | None = None
    use_ray: bool = False
    ray_address: str | None = None

    @property
    def is_on_ray(self) -> bool:
        return self.use_ray or self.ray_address is not None

    @property
    def size(self) -> float:
        """How many settings there are to choose from."""
        sizes = [len(v) if isinstance(v, list) else v.size for v in self.parameters.values()]
        return math.inf if math.inf in sizes else math.prod(sizes)


_KEYS = Space.__annotations__ | {"goal": _Goal, "repeats": _Few, "comment": Any}
del _KEYS["path"]


def read_space(path: str) -> Space:
    try:
        return _space(path, _read_json(path))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error.message}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = collections.Counter(key for key, _ in pairs)
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise ConfigError(f"{repeated[0]!r} appears twice. Keep one.")
    return dict(pairs)


def _read_json(path: str) -> Any:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ConfigError(f"it may have {MAX_FILE_BYTES:,} bytes at most.")
        return json.loads(content, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}). JSON has double "
            "quotes, true and false, no comments and no comma before a closing bracket."
        ) from None
    except UnicodeDecodeError:
        raise ConfigError("this is not UTF-8 text. Save it as UTF-8.") from None
    except ConfigError:
        raise
    except (RecursionError, ValueError):
        raise ConfigError("brackets are nested too deeply, or a number is too long.") from None


def _space(path: str, content: Any) -> Space:
    if not isinstance(content, dict):
        raise ConfigError('it must be an object such as {"parameters": {"Adam.lr": [1e-3, 1e-4]}}.')
    given = _without_repeats([(key.strip().lower(), value) for key, value in content.items()])
    options = {key: _option(key, value) for key, value in given.items() if value is not None}
    named = options.pop("parameters", {}).items()
    parameters = _without_repeats([(_name(name), _values(name, values)) for name, values in named])
    options.pop("comment", None)
    seeds = _seeds(options.pop("seeds", None), options.pop("repeats", None), parameters)
    space = Space(path, parameters, seeds, **options)
    intervals = [name for name, values in parameters.items() if isinstance(values, Interval)]
    if space.search == "grid" and (intervals or space.num_settings):
        what = f"the interval of {intervals[0]}" if intervals else '"num_settings"'
        raise ConfigError(f'{what} needs "search": "random" or "optuna".')
    if space.search != "grid" and not space.num_settings:
        raise ConfigError(
            f'a search by "{space.search}" needs "num_settings". Say how many to try.'
        )
    if space.use_gpu and not space.gpus:
        raise ConfigError('"use_gpu" is true, and "gpus" is empty. List their numbers.')
    count = int(min(space.num_settings or math.inf, space.size))
    if count * len(seeds) > MOST_TRIALS:
        shown = f"{count:,}" if count < 10**15 else f"10^{math.log10(count):.0f}"
        raise ConfigError(
            f"{shown} settings x {len(seeds):,} seeds are more than the limit of {MOST_TRIALS:,} "
            'trials. Try fewer values, or use "search": "random" with "num_settings".'
        )
    return dataclasses.replace(space, num_settings=count)


def _option(key: str, value: Any) -> Any:
    if key not in _KEYS:
        advice = _suggest(key, _KEYS) or f" The keys are: {', '.join(_KEYS)}."
        advice = ' Put it inside "parameters".' if "." in key else advice
        raise ConfigError(f"unknown key {key!r}.{advice}")
    if key == "gpus" and isinstance(value, int):
        value = [value]
    if key in ("search", "goal") and isinstance(value, str):
        value = value.lower()
    try:
        return checked(value, _KEYS[key])
    except BadValue as problem:
        raise ConfigError(f'"{key}" {problem}') from None


def _name(name: str) -> str:
    if not re.fullmatch(r"(\w+/)*\w+(\.\w+)*", name.strip()):
        raise ConfigError(f'{name!r} is no gin name. Write one as in "actor/Adam.lr".')
    return name.strip()


def _parsed(name: str, text: str) -> Any:
    """A string as a value of gin's."""
    # The bracket keeps the text from holding any statement of its own.
    try:
        (binding,) = parse_configuration(f"x = [{text}\n]", name, ()).bindings
        (value,) = binding.value
    except ValueError:  # A ConfigError is one too.
        raise ConfigError(
            f"{name}: {text[:200]!r} is no gin value. It is parsed and never evaluated, so write "
            "numbers out in place of range(...) or arithmetic."
        ) from None
    return value


def _choice(name: str, item: Any) -> str:
    """As in ALF, a string is gin text. One that cannot be, such as CartPole-v1, is a string."""
    if isinstance(item, str):
        try:
            item = _parsed(name, item)
        except ConfigError:
            if re.match(r"\s*([@%(\[{'\"]|[-+]?[\d.,\s]+$)", item):
                raise
    try:
        text = to_text(item)
    except (TypeError, RecursionError):
        raise ConfigError(f"{name}: a value is NaN, or is nested too deeply.") from None
    _parsed(name, text)
    return text


def _values(name: str, values: Any) -> Choices | Interval:
    if isinstance(values, dict):
        return _interval(name, values)
    items = _parsed(name, values) if isinstance(values, str) and "," in values else values
    if isinstance(items, str) and items.strip().startswith(("[", "range")):
        items = _parsed(name, items)
    if not isinstance(items, list | tuple) or not items:
        raise ConfigError(f"{name} needs a list of one value or more, such as [0.9, 0.99].")
    if len(items) > MOST_TRIALS:
        raise ConfigError(f"{name} has more than {MOST_TRIALS:,} values. Use an interval.")
    texts = [_choice(name, item) for item in items]
    if repeated := [text for text, count in collections.Counter(texts).items() if count > 1]:
        raise ConfigError(f"{name} has the value {repeated[0]} twice. Keep one.")
    return texts


def _interval(name: str, given: dict[str, Any]) -> Interval:
    ends = [given.get(end) for end in ("min", "max")]
    are_numbers = all(type(end) in (int, float) and abs(end) < 1e300 for end in ends)  # type: ignore[arg-type]
    has_form = given.keys() <= {"min", "max", "log"} and isinstance(given.get("log", False), bool)
    interval = Interval(**given) if are_numbers and has_form else None
    if interval is None or interval.min >= interval.max or (interval.log and interval.min <= 0):
        raise ConfigError(
            f'{name}: an interval is {{"min": 1e-4, "max": 1e-2, "log": true}}, with min below max '
            "and, for log, above 0."
        )
    if interval.is_whole and interval.max - interval.min == 1:
        low, high = interval.min, interval.max
        raise ConfigError(
            f"{name}: whole numbers as ends give whole numbers. Write {low}.0 and {high}.0 for "
            f"all between them, or the list [{low}, {high}]."
        )
    return interval


def _seeds(seeds: Any, repeats: int | None, parameters: dict[str, Any]) -> list[int]:
    if SEED in parameters:  # That is how ALF's users name them.
        listed = parameters.pop(SEED)
        if seeds is not None or not isinstance(listed, list) or not all(map(str.isdecimal, listed)):
            raise ConfigError('give the seeds once, as a list of whole numbers in "seeds".')
        seeds = list(map(int, listed))
    if seeds is None:
        return list(range(repeats or 1))
    if not seeds or len(set(seeds)) < len(seeds):
        raise ConfigError('"seeds" must list one seed or more, each once.')
    if repeats not in (None, 1, len(seeds)):
        raise ConfigError(f'"repeats" is {repeats}, but there are {len(seeds)} seeds. Remove it.')
    return list(seeds)


def read_seeds(text: str) -> list[int]:
    """The value of `--seeds`. A number alone counts them."""
    if re.fullmatch(r"\s*[0-9]{1,19}\s*", text):
        spans = [range(int(text))]
    else:
        spans = list(map(_span, text.strip().removesuffix(",").split(",")))
    if not all(spans):
        raise ConfigError(
            f"--seeds cannot be {text[:200]!r}. Give their number (10 for seeds 0 to 9), a range "
            "from low to high (100-109), or a list (1,2,5). For seed 7 alone, write 7-7."
        )
    if sum(span.stop - span.start for span in spans) > MOST_TRIALS:
        raise ConfigError(
            f"--seeds {text[:200]} asks for more than {MOST_TRIALS:,} seeds. A number alone says "
            "how many; for one seed, write a range such as 7-7."
        )
    seeds = [seed for span in spans for seed in span]
    if max(seeds) > 2**63:
        raise ConfigError(f"--seeds has {max(seeds)}, but a seed can be 2**63 at most.")
    if repeated := [seed for seed, count in collections.Counter(seeds).items() if count > 1]:
        raise ConfigError(f"--seeds has seed {repeated[0]} twice. Keep one.")
    return seeds


def _span(text: str) -> range:
    """Empty if it is neither a seed nor a range of them."""
    match = re.fullmatch(r"\s*([0-9]{1,19})\s*(?:-\s*([0-9]{1,19})\s*)?", text)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


def seeds_text(seeds: Collection[int]) -> str:
    """What `read_seeds` reads as them."""
    firsts = sorted(seed for seed in seeds if seed - 1 not in seeds)
    lasts = sorted(seed for seed in seeds if seed + 1 not in seeds)
    pairs = zip(firsts, lasts)
    return ",".join(f"{a}-{b}" if a < b or len(seeds) == 1 else str(a) for a, b in pairs)
