"""The suites. To add one, write a module in one of these folders. It has:

a docstring           Its first line says what it measures, and the rest gives the method.
TAKES, NEEDS          About how long it takes, and what it needs, in words.
QUICK                 The options of a tiny trial.
add_options(parser)   The defaults are the options of the published figures.
run(options)          Yields each `Table`, and a text for each target that is missed.
findings(tables)      Optional: what the tables show, as a list of short texts for the docs.
IS_PUBLISHED = False  Optional: for a check whose figures are not stored.

A suite imports neither torch nor alf_like. It leaves that to the programs that it measures.
"""

import importlib
from pathlib import Path
from types import ModuleType

GROUPS = {
    group: sorted(path.stem for path in Path(__file__).with_name(group).glob("[a-z]*.py"))
    for group in ("speed", "scores", "checks")
}
NAMES = {name: group for group, names in GROUPS.items() for name in names}


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{NAMES[name]}.{name}")
