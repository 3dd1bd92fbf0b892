"""Write a policy or a supervised model as one file that runs without alf_like."""

from alf_like._process.startup import permanent_imports
from alf_like.bin._command import Command
from alf_like.bin._seeds import one_run
from alf_like.core.errors import ConfigError

_COMMAND = Command("export", __doc__)
_COMMAND.add_string("root_dir", None, "The run's folder.")
_COMMAND.add_string(
    "checkpoint_step",
    None,
    "latest, best or an iteration. By default the one that play or predict takes.",
)
_COMMAND.add_string("output", None, "The file to write: .pt2 or .onnx.")
_COMMAND.add_string("agent_group", None, "With several groups of agents, the one to export.")


def main(arguments: list[str] | None = None) -> None:
    with _COMMAND.running(arguments) as flags:
        if not flags.root_dir or not flags.output:
            raise ConfigError("give the run's --root_dir, and an --output such as policy.onnx.")
        with permanent_imports():
            from alf_like.workflow._export.export import export

        checkpoint = flags.checkpoint_step and flags.checkpoint_step.lower()
        print(export(one_run(flags.root_dir), checkpoint or None, flags.output, flags.agent_group))


if __name__ == "__main__":
    main()
