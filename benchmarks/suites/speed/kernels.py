"""The compiled kernels on large, normalised, convolutional, attention and recurrent networks.

The contestants take turns, each in one process and with one thread unless it says otherwise. The
first turn of each warms up, and is left out.

`large` times the whole loop of `sac_large`. Its matrix products, divided by all its time, must come
to 70% of the best rate that any back end reaches on square matrices. They count as dense, although
our kernel may skip the zeros that a ReLU leaves, so the share can pass 100%. With layer norm it
must keep 0.85 of its speed, and two threads must make it 1.5 times as fast.

`updates` times updates alone, with their sampling, compiled and eager. The networks are those of
`rainbow_minatar_breakout`, `rainbow_atari` and `muzero_connect_four`, and the first again with two
transformer layers of width 64 in place of its convolution. Compiling must make the first twice as
fast, and none slower.

`start` counts the CPU seconds from the start of the process to the end of the first update of
`ppo_lstm_masked_cart_pole`, on 8 windows of 20 steps and of 1,000. Cold is with an empty cache of
compiled code, and includes the C++ compiler. The long window may take twice as long.
"""

import tempfile

from benchmarks.harness import options as flags
from benchmarks.harness.processes import in_turns, measure, program
from benchmarks.harness.tables import Ratio, Table, figures, median, sentences, span
from benchmarks.workloads.kernels import NETWORKS

TAKES = "3 minutes"
NEEDS = "two cores, and the `minatar` and `atari` extras"
QUICK = {"parts": ["updates"], "networks": ["minatar"], "repeats": 1, "seconds": 0.1}
LEAST_SHARE = 0.7
# Of `sac_large`: a binding, and the lowest acceptable ratio to the speed without it.
VARIANTS = {
    "Layer norm": ("EncodingNetwork.norm = 'layer'", 0.85),
    "Two threads": ("TrainerConfig.num_threads = 2", 1.5),
}
LEAST_GAINS = dict.fromkeys(NETWORKS, 1) | {"minatar": 2}
NAMES = {
    "minatar": "MinAtar",
    "atari": "Atari",
    "connect_four": "MuZero's Connect Four",
    "transformer": "a small transformer",
}
WINDOWS, MOST_START_RATIO = (20, 1000), 2


def add_options(parser):
    flags.add_subset(parser, "--parts", PARTS)
    flags.add_subset(parser, "--networks", NETWORKS)
    flags.add_repeats(parser, 5)
    flags.add_seconds(parser, 0.6)
    flags.add_clock(parser)


def race(function, arguments, options):
    """`arguments` has a tuple for each contestant. A run has its updates a second by each clock."""
    calls = {
        name: program(f"compiled.kernels.{function}", *each, options.seconds)
        for name, each in arguments.items()
    }
    return {name: runs[1:] for name, runs in in_turns(calls, 1 + options.repeats).items()}


def large(options):
    work = measure("floor.rate_and_flops", "sac_large")
    bindings = {"plain": []} | {name: [binding] for name, (binding, _) in VARIANTS.items()}
    runs = race("whole_loop", {name: ("sac_large", b) for name, b in bindings.items()}, options)
    speed = median(runs["plain"], options.clock)
    share = speed * work["flops"] / work["gigaflops"] / 1e9
    if share < LEAST_SHARE:
        yield f"sac_large runs at {share:.0%} of the best matrix rate, below {LEAST_SHARE:.0%}"
    cells = [f"{speed:.0f}", f"{work['gigaflops']:.0f}", f"{share:.0%}"]
    for name, (_, least) in VARIANTS.items():
        clock = "seconds" if name == "Two threads" else options.clock
        cells.append(ratio := Ratio(runs[name], runs["plain"], clock))
        if ratio.value < least:
            yield f"sac_large, {name.lower()}: the ratio is {ratio.value:.2f}, below {least}"
    yield Table("large", ["Updates/s", "Best GFLOP/s", "Share", *VARIANTS], [cells])


def updates(options):
    rows = []
    for network in options.networks:
        sides = {"compiled": (network, True), "eager": (network, False)}
        compiled, eager = race("updates", sides, options).values()
        ratio, least = Ratio(compiled, eager, options.clock), LEAST_GAINS[network]
        times = (f"{1e3 / median(runs, options.clock):.2f}" for runs in (compiled, eager))
        rows.append([NAMES[network], *times, ratio])
        if ratio.value < least:
            yield f"{network}: compiled / eager is {ratio.value:.2f}, below {least}"
    yield Table("updates", ["Network", "Compiled, ms", "Eager, ms", "Times as fast"], rows)


def start(options):
    def cold_and_warm(window):
        with tempfile.TemporaryDirectory() as cache:
            call = "compiled.kernels.recurrent_start", window
            return [measure(*call, cache=cache) for _ in range(2)]

    rows = []
    for cache, short, long in zip(("Cold", "Warm"), *map(cold_and_warm, WINDOWS)):
        rows.append([cache, f"{short:.1f}", f"{long:.1f}", f"{long / short:.2f}"])
        if long > MOST_START_RATIO * short:
            yield f"{cache.lower()} start: the long window takes {long / short:.2f} times as long"
    yield Table("start", ["Cache", *(f"Window of {size:,}" for size in WINDOWS), "Ratio"], rows)


PARTS = {"large": large, "updates": updates, "start": start}


def run(options):
    for part in options.parts:
        yield from PARTS[part](options)


def findings(tables):
    found = sentences(
        tables,
        large="With its products counted as dense, `sac_large` runs at {Share} of the best matrix "
        "rate, {Best GFLOP/s} GFLOP/s. Its speed is multiplied by {Layer norm} with layer norm, "
        "and by {Two threads} on two threads.",
    )
    if rows := tables.get("updates"):
        gains = (f"{figures(row['Times as fast'])[0]} for {row['Network']}" for row in rows)
        *others, last = gains
        listed = " and ".join(filter(None, (", ".join(others), last)))
        found.append(f"Compiling multiplies the speed of an update by {listed}.")
    if rows := tables.get("start"):
        short, long = (span(row[title] for row in rows) for title in list(rows[0])[1:3])
        found.append(
            f"Recurrent PPO ends its first update after {short} CPU seconds with a window of 20, "
            f"and {long} with one of 1,000 (warm to cold)."
        )
    return found
