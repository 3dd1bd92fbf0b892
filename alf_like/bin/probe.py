"""Test the configured algorithm on tiny tasks with known answers, then compiling and resuming."""

import sys

from absl import flags

from alf_like._process.startup import permanent_imports
from alf_like.bin import _command
from alf_like.core.errors import ConfigError

_FLAGS = flags.FlagValues()
_command.define_gin_flags(_FLAGS)
flags.DEFINE_list("checks", None, "Only these, such as delayed,resume.", flag_values=_FLAGS)


def main(arguments: list[str] | None = None) -> None:
    with _command.running("probe", __doc__, _FLAGS, arguments):
        if not _FLAGS.gin_file and not _FLAGS.gin_param:
            raise ConfigError("give the --gin_file that configures the algorithm.")
        with permanent_imports():
            from alf_like.workflow import probes

        outcomes = []
        for result in probes._results(
            _FLAGS.gin_file, _FLAGS.gin_param, _FLAGS.checks or probes.CHECKS
        ):
            print(result, flush=True)
            outcomes.append(result.outcome)
        print(
            ", ".join(f"{outcomes.count(word)} {word}" for word in ("passed", "failed", "skipped"))
        )
        sys.exit(int("failed" in outcomes or "passed" not in outcomes))


if __name__ == "__main__":
    main()
