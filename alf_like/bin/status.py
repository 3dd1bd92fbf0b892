"""Show the runs under a folder: their state, progress, score and checkpoints."""

from absl import flags

from alf_like.bin import _command

_FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "root_dir", "runs", "The folder to search; runs by default.", flag_values=_FLAGS
)


def _status() -> int:
    from alf_like.workflow._status import describe_runs

    print(describe_runs(_FLAGS.root_dir))
    return 0


def main(arguments: list[str] | None = None) -> None:
    _command.run("status", __doc__, _FLAGS, _status, arguments)


if __name__ == "__main__":
    main()
