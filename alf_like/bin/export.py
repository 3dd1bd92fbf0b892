"""Write a policy or a supervised model as one file that runs without alf_like."""

from absl import flags

from alf_like._process.startup import permanent_imports
from alf_like.bin import _command
from alf_like.core.errors import ConfigError

_FLAGS = flags.FlagValues()
flags.DEFINE_string("root_dir", None, "The run's folder.", flag_values=_FLAGS)
flags.DEFINE_string(
    "checkpoint_step",
    None,
    "latest, best or an iteration. By default the one that play or predict takes.",
    flag_values=_FLAGS,
)
flags.DEFINE_string("output", None, "The file to write: .pt2 or .onnx.", flag_values=_FLAGS)


def main(arguments: list[str] | None = None) -> None:
    with _command.running("export", __doc__, _FLAGS, arguments):
        if not _FLAGS.root_dir or not _FLAGS.output:
            raise ConfigError("give the run's --root_dir, and an --output such as policy.onnx.")
        with permanent_imports():
            from alf_like.workflow._export.files import export

        checkpoint = _FLAGS.checkpoint_step and _FLAGS.checkpoint_step.lower()
        print(export(_FLAGS.root_dir, checkpoint or None, _FLAGS.output))


if __name__ == "__main__":
    main()
