"""What the commands do with the folder of `train --seeds`."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from alf_like._process.signals import Requests
from alf_like._process.startup import permanent_imports
from alf_like.bin._command import Command, program, quoted
from alf_like.core.errors import ConfigError


def add_seed_flags(command: Command) -> None:
    examples = "10 (for 0 to 9), 100-109, or a list such as 1,2,5"
    command.add_string("seeds", None, f"Train a run for each seed: {examples}.")
    command.add_integer(
        "max_worker_num", None, "How many seeds train at a time; by default they fill the cores.", 1
    )


def train_seeds(flags: Any, requests: Requests) -> int:
    """Returns the exit code."""
    if flags.seeds is None:
        raise ConfigError("--max_worker_num is for several seeds. Add --seeds, or leave it out.")
    from alf_like.workflow._sweep.pool import Launcher, launching
    from alf_like.workflow._sweep.space import read_seeds

    seeds = read_seeds(flags.seeds)
    if flags.nproc != 1:
        raise ConfigError(
            "--seeds gives each core a seed, and --nproc spreads one run over several. Leave one "
            "out. To say how many seeds train at a time, use --max_worker_num."
        )
    # Each seed has the threads of a run alone. A check starts none, so it needs no template.
    starting = (
        contextlib.nullcontext(Launcher()) if flags.check else launching(limits_threads=False)
    )
    with starting as launcher:
        with permanent_imports():
            from alf_like.workflow._sweep.seeds import Seeds
            from alf_like.workflow.training import _resolved

        base, root = _resolved(flags.gin_file, flags.gin_param, flags.root_dir, of_seeds=True)
        sweep = Seeds(base, seeds, flags.max_worker_num, root, requests, launcher)
        if flags.check:
            print(sweep.describe())
            print(f"The configuration works with seed {seeds[0]}. Nothing was written.")
            return 0
        summary, code = sweep.run()
    print(summary)
    if code > 1:
        print("Not all seeds have finished. Run the same command to continue.")
    elif code == 1:
        print(f"Each seed's own output is in {quoted(root)}/seed_<n>/output.txt.")
    else:
        print(f"See the curves: {program('alf-like')} report --root_dir {quoted(root)}")
    return code


def one_run(root_dir: str) -> str:
    """The folder itself or, if it holds several seeds, that of the best."""
    from alf_like.workflow._scores import best_seed_folder

    if (best := best_seed_folder(Path(root_dir).expanduser())) is None:
        return root_dir
    print(f"Using the seed with the best score, in {best}.", file=sys.stderr)
    return str(best)
