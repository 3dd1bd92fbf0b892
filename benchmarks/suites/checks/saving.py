"""The cost of checkpoints with a full 2 GB replay buffer.

A DQN run fills its buffer, saves, collects 1% more and saves again. The second save must take under
a tenth of the first one's time, and peak memory must rise by under 10%.
"""

from benchmarks.harness.processes import measure
from benchmarks.harness.tables import Table, sentences

TAKES = "a minute"
NEEDS = "3 GB of memory and 2 GB of disk"
QUICK = {"gigabytes": 0.1}


def add_options(parser):
    parser.add_argument("--gigabytes", type=float, default=2, help="the buffer's size")


def run(options):
    found = measure("memory.saves", options.gigabytes)
    seconds = f"{found['first']:.2f}", f"{found['second']:.3f}"
    peaks = f"{found['peak_before']:,.0f}", f"{found['peak_after']:,.0f}"
    header = ["GB", "First save, s", "Second save, s", "Peak MB before", "Peak MB after"]
    yield Table("saves", header, [[f"{options.gigabytes:g}", *seconds, *peaks]])
    if found["second"] >= found["first"] / 10:
        yield "the second save takes a tenth of the first one's time, or more"
    if found["peak_after"] >= 1.1 * found["peak_before"]:
        yield "saving raises the peak of memory by 10% or more"


def findings(tables):
    return sentences(
        tables,
        saves="Saving {GB} GB of replay takes {First save, s} s. The next save, after 1% of it has "
        "changed, takes {Second save, s} s. Saving takes peak memory from {Peak MB before} to "
        "{Peak MB after} MB.",
    )
