"""Show the runs under a folder: their state, progress, score and checkpoints."""

from alf_like.bin._command import Command

_COMMAND = Command("status", __doc__)
_COMMAND.add_string("root_dir", "runs", "The folder to search; runs by default.")


def main(arguments: list[str] | None = None) -> None:
    with _COMMAND.running(arguments) as flags:
        from alf_like.workflow._status import describe_runs

        print(describe_runs(flags.root_dir))


if __name__ == "__main__":
    main()
