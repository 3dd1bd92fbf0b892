"""More than one process: `python benchmarks/scaling.py`. It needs two idle cores.

Times two ranks against one on the image classifier, and asynchronous collection against
synchronous where collecting costs as much as training. Then it measures what each of Ray's
processes spends on an order. Rates leave out start-up and the first iterations. Exits with 1 if a
speed-up is below 1.5.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from harness import FOLDER, Ratio, bindings_of, measure, median, print_table, verdict
from real_data import write_mnist

TARGET = 1.5
SAC = [
    "create_environment.env_name = 'busy:Busy-v0'",
    "TrainerConfig.algorithm_ctor = @SacAlgorithm",
    "TrainerConfig.initial_collect_steps = 300",
]
# The example, its iterations and further bindings.
ON_RAY = {
    "ray_r2d2_masked_cart_pole": (2000, []),
    "ray_muzero_tic_tac_toe": (1000, []),
    "rainbow_atari": (
        100,
        [
            "create_environment.num_parallel_environments = 2",
            "TrainerConfig.num_actors = 2",
            "TrainerConfig.initial_collect_steps = 200",
            "TrainerConfig.replay_buffer_length = 2000",
        ],
    ),
}


def one(example, bindings, first, last, nproc):
    sys.path.append(str(FOLDER / "workloads"))
    import laps
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    import alf_like
    from alf_like._distributed.actors.player import packed

    settings = {"num_iterations": last, "evaluate": False, "random_seed": 0, "num_checkpoints": 1}
    bindings += [*bindings_of(settings | {"compile": True}), "TrainerConfig.callbacks = [@Laps()]"]
    bindings += [f"Laps.first = {first}", f"Laps.last = {last}"]
    with tempfile.TemporaryDirectory() as root:
        alf_like.train(example, bindings, root, nproc)
        events = EventAccumulator(f"{root}/train").Reload()
    start, end = laps.readings
    found = {name: end[name] - start[name] for name in end}
    found["steps_per_second"] = found["steps"] / found["seconds"]
    for tag in {"time/unroll", "time/train"} & {*events.Tags()["scalars"]}:
        found[tag] = statistics.median(event.value for event in events.Scalars(tag))
    trainer = laps.Laps.latest.trainer
    if trainer.config.num_actors:
        source = trainer._collector.source
        interval = source._settings.publish_interval
        found["orders"] = (last - first) / interval
        found["weight_bytes"] = len(packed(trainer._parts.agent))
        found["delivery_bytes"] = interval * source.latest._table.bytes.nbytes
    print(json.dumps(found))


def run(example, bindings, first, last, nproc=1):
    return measure("scaling.py", "--one", json.dumps([example, bindings, first, last, nproc]))


def ranks(repeats):
    with tempfile.TemporaryDirectory() as data:
        source = f"image_folder.root = '{write_mnist(Path(data))}'"
        kinds = {"one": (1, 1), "two ranks": (2, 1), "one rank, two threads": (1, 2)}
        runs = {kind: [] for kind in kinds}
        for _ in range(3 * repeats):  # With both cores busy, single rounds scatter widely.
            for kind, (nproc, threads) in kinds.items():
                bindings = [source, f"TrainerConfig.num_threads = {threads}"]
                runs[kind].append(run("image_classifier", bindings, 1, 3, nproc))
    rows = [[k, f"{median(r):,.0f}", Ratio(r, runs["one"])] for k, r in runs.items()]
    print_table(["image_classifier", "Samples a second", "Ratio"], rows)
    return rows[1][2].value


def asynchronous(repeats):
    def with_step(seconds, *more):
        cost = f"create_environment.env_kwargs = {{'seconds': {seconds}}}"
        return run(None, [*SAC, cost, *more], 500, 4500)

    free = with_step(0)
    seconds = max(0, free["time/train"] - free["time/unroll"])
    runs = {"synchronous": [], "async_unroll": []}
    for _ in range(repeats):
        runs["synchronous"].append(with_step(seconds))
        runs["async_unroll"].append(with_step(seconds, "TrainerConfig.async_unroll = True"))
    rows = [
        [
            kind,
            *(f"{1000 * median(r, f'time/{part}'):.2f}" for part in ("unroll", "train")),
            f"{median(r):,.0f}",
            Ratio(r, runs["synchronous"]),
        ]
        for kind, r in runs.items()
    ]
    print_table(["SAC", "Unroll, ms", "Train, ms", "Steps a second", "Ratio"], rows)
    return rows[1][-1].value


def orders(_):
    rows, roles = [], ("actors", "learner", "driver", "rest of Ray")
    for example, (count, bindings) in ON_RAY.items():
        found = run(example, bindings, count // 4, count)
        sizes = (f"{found[f'{name}_bytes'] / 1000:,.0f}" for name in ("weight", "delivery"))
        times = (f"{1000 * found[role] / found['orders']:.1f}" for role in roles)
        rows.append([f"`{example}`", f"{found['steps'] / found['orders']:,.0f}", *sizes, *times])
    header = ["An order, two actors", "Steps", "Weights, kB", "Steps, kB"]
    print_table([*header, *(f"CPU ms, {role}" for role in roles)], rows)


PARTS = {"ranks": ranks, "async": asynchronous, "orders": orders}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return one(*json.loads(options.one))
    ratios = {part: PARTS[part](options.repeats) for part in options.parts}
    return verdict(
        f"{part}: {r:.2f}, against {TARGET}" for part, r in ratios.items() if r and r < TARGET
    )


if __name__ == "__main__":
    sys.exit(main())
