"""Rainbow's memory on Pong with a million frames in replay.

It trains `rainbow_atari` for 20,000 steps, with updates from step 1,600 on. Then it fills the
replay buffer with copies of those steps and trains on. The process must stay under 8 GB. The run is
too short to learn Pong.
"""

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure
from benchmarks.harness.tables import Table, sentences

TAKES = "10 minutes"
NEEDS = "the `atari` extra and 8 GB of memory"
QUICK = {"steps": 2000, "frames": 10_000}
MOST_GIGABYTES = 8


def add_options(parser):
    parser.add_argument("--steps", type=flags.count, default=20_000)
    parser.add_argument("--frames", type=flags.count, default=1_000_000, help="the buffer's size")


def run(options):
    found = measure("memory.atari", options.steps, options.frames, timeout=7200)
    counts = (f"{found[name]:,.0f}" for name in ("steps", "updates", "seconds"))
    row = [*counts, f"{options.frames:,}", f"{found['replay']:.2f}", f"{found['peak']:.2f}"]
    yield Table("memory", ["Steps", "Updates", "Seconds", "Frames", "Replay GB", "Peak GB"], [row])
    if found["peak"] >= MOST_GIGABYTES:
        yield f"the peak is {found['peak']:.2f} GB"


def findings(tables):
    return sentences(
        tables,
        memory="With {Frames} frames, `rainbow_atari` holds {Replay GB} GB of replay and peaks at "
        "{Peak GB} GB.",
    )
