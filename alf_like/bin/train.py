"""Train from gin files, on one seed or on many, or resume the run in --root_dir."""

import signal
import sys

from alf_like._process.signals import HANDLED_SIGNALS, handling_signals
from alf_like._process.startup import permanent_imports
from alf_like.bin._command import Command
from alf_like.bin._seeds import add_seed_flags, train_seeds

_COMMAND = Command("train", __doc__)
_COMMAND.add_gin_flags()
_COMMAND.add_string("root_dir", None, "The run's folder; by default runs/<last gin file>.")
_COMMAND.add_bool("check", False, "Only build the run, try one tiny iteration and describe it.")
_COMMAND.add_integer("nproc", 1, "How many data-parallel ranks train on this machine.")
add_seed_flags(_COMMAND)

_EXIT_TRY_AGAIN = 75


def main(arguments: list[str] | None = None) -> None:
    # This is what `handling_signals` puts back, so that a late signal cannot change the exit code.
    for number in HANDLED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with handling_signals() as requests, _COMMAND.running(arguments) as flags:
        if flags.seeds is not None or flags.max_worker_num:
            sys.exit(train_seeds(flags, requests))
        with permanent_imports():
            from alf_like._distributed.group import launched_rank
            from alf_like.bin._closing import print_closing
            from alf_like.workflow._nproc import further_ranks
            from alf_like.workflow.training import _configured

        with _configured(flags.gin_file, flags.gin_param, flags.root_dir) as trainer:
            if flags.check:
                print(trainer.check())
                ranks = " on one rank" * (flags.nproc > 1)
                print(f"The configuration works{ranks}. Nothing was written.")
                return
            with further_ranks(flags.nproc, trainer.root_dir):
                run = trainer.train()
        if run.state != "finished":
            sys.exit(_EXIT_TRY_AGAIN)
        if not launched_rank():
            print_closing(run, trainer.config._algorithm_class)


if __name__ == "__main__":
    main()
