"""Training speed of TQC, DroQ and CrossQ beside SBX.

The method is that of the `speed` suite. Each has the sizes of `sac_large`, and otherwise SBX's
defaults. DroQ makes 20 updates a step, of which one moves the actor. SBX's CrossQ also normalises
its networks' inputs. The target is 1.2 times SBX's speed.
"""

from benchmarks.harness import options as flags
from benchmarks.suites.speed import off_policy_speed

TAKES = "5 minutes"
NEEDS = "`make sbx`"
QUICK = {"workloads": ["tqc"], "repeats": 1, "seconds": 0.2}
run, findings = off_policy_speed.run, off_policy_speed.findings


def add_options(parser):
    flags.add_subset(parser, "--workloads", off_policy_speed.WITH_SBX)
    flags.add_repeats(parser)
    flags.add_seconds(parser, 4)
    flags.add_python(parser, "sbx")
