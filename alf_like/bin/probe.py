"""Test the configured algorithm on tiny tasks with known answers, then compiling and resuming."""

import sys

from alf_like._process.startup import permanent_imports
from alf_like.bin._command import Command
from alf_like.core.errors import ConfigError

_COMMAND = Command("probe", __doc__)
_COMMAND.add_gin_flags()
_COMMAND.add_list("checks", None, "Only these, such as delayed,resume.")


def main(arguments: list[str] | None = None) -> None:
    with _COMMAND.running(arguments) as flags:
        if not flags.gin_file and not flags.gin_param:
            raise ConfigError("give the --gin_file that configures the algorithm.")
        with permanent_imports():
            from alf_like.workflow import probes

        outcomes = []
        for result in probes._results(
            flags.gin_file, flags.gin_param, flags.checks or probes.CHECKS
        ):
            print(result, flush=True)
            outcomes.append(result.outcome)
        print(
            ", ".join(f"{outcomes.count(word)} {word}" for word in ("passed", "failed", "skipped"))
        )
        sys.exit(int("failed" in outcomes or "passed" not in outcomes))


if __name__ == "__main__":
    main()
