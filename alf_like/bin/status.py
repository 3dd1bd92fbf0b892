"""Show the runs under a folder: their state, progress, score and checkpoints."""

from absl import flags

from alf_like.bin import _command

_FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "root_dir", "runs", "The folder to search; runs by default.", flag_values=_FLAGS
)


def main(arguments: list[str] | None = None) -> None:
    with _command.running("status", __doc__, _FLAGS, arguments):
        from alf_like.workflow._status import describe_runs

        print(describe_runs(_FLAGS.root_dir))


if __name__ == "__main__":
    main()
