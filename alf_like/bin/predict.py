"""Apply a run's model to images, texts or an array, and write CSV or label images."""

from absl import flags

from alf_like._process.startup import permanent_imports
from alf_like.bin import _command
from alf_like.core.errors import ConfigError

_FLAGS = flags.FlagValues()
flags.DEFINE_string("root_dir", None, "The run's folder.", flag_values=_FLAGS)
flags.DEFINE_string(
    "input",
    None,
    "An image, a folder of images, a table or .txt file of texts, or a .npy file.",
    flag_values=_FLAGS,
)
flags.DEFINE_string(
    "output",
    None,
    "The CSV file to write; stdout by default. For segmentation a folder, by default the run's "
    "predictions/.",
    flag_values=_FLAGS,
)
flags.DEFINE_string(
    "checkpoint_step",
    None,
    "latest, best or an epoch. By default the best, if the run has one.",
    flag_values=_FLAGS,
)


def main(arguments: list[str] | None = None) -> None:
    with _command.running("predict", __doc__, _FLAGS, arguments):
        if not _FLAGS.root_dir or not _FLAGS.input:
            raise ConfigError(
                "give the --root_dir of a run, and the --input to apply its model to."
            )
        with permanent_imports():
            from alf_like.workflow._predict.predict import predict

        checkpoint = _FLAGS.checkpoint_step and _FLAGS.checkpoint_step.lower()
        predict(_FLAGS.root_dir, checkpoint, _FLAGS.input, _FLAGS.output)


if __name__ == "__main__":
    main()
