"""The `kills` suite on several agents, Dict actions and attention, with figures of its own.

The cases are MAPPO on two groups, PPO with a Dict action, and PPO and R2D2 with attention. All are
compiled.
"""

from benchmarks.suites.checks import kills

TAKES = "4 minutes"
NEEDS = "the `pettingzoo` and `popgym` extras"
QUICK = {"cases": ["dict_actions"], "kills": 2}
run = kills.run


def add_options(parser):
    kills.add_options(parser)
    parser.set_defaults(cases=list(kills.AGENTS_ACTIONS_AND_ATTENTION), kills=40)


def findings(tables):
    start = "With several agents, Dict actions or attention,"
    return [f"{start} {finding}" for finding in kills.findings(tables)]
