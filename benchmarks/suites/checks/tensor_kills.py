"""The `kills` suite on tensor environments, with figures of its own.

The cases are PPO, SAC, recurrent PPO and R2D2, all compiled.
"""

from benchmarks.suites.checks import kills

TAKES = "5 minutes"
NEEDS = "no extra"
QUICK = {"cases": ["ppo_tensor"], "kills": 2}
run = kills.run


def add_options(parser):
    kills.add_options(parser)
    parser.set_defaults(cases=list(kills.ON_TENSORS))


def findings(tables):
    return [f"On tensor environments, {finding}" for finding in kills.findings(tables)]
