"""The `kills` suite on offline and hindsight runs, with figures of its own.

The cases are IQL, TD3+BC with priorities, and hindsight with and without them, all compiled.
"""

from benchmarks.suites.checks import kills

TAKES = "3 minutes"
NEEDS = "no extra"
QUICK = {"cases": ["iql"], "kills": 2}
run = kills.run


def add_options(parser):
    kills.add_options(parser)
    parser.set_defaults(cases=list(kills.FROM_DATA_AND_GOALS), kills=40)


def findings(tables):
    return [f"Offline and with hindsight, {finding}" for finding in kills.findings(tables)]
