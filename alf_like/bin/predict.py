"""Apply a run's model to images, texts or an array, and write CSV or label images."""

from alf_like._process.startup import permanent_imports
from alf_like.bin._command import Command
from alf_like.bin._seeds import one_run
from alf_like.core.errors import ConfigError

_COMMAND = Command("predict", __doc__)
_COMMAND.add_string("root_dir", None, "The run's folder.")
_COMMAND.add_string(
    "input", None, "An image, a folder of images, a table or .txt file of texts, or a .npy file."
)
_COMMAND.add_string(
    "output",
    None,
    "The CSV file to write; stdout by default. For segmentation a folder, by default the run's "
    "predictions/.",
)
_COMMAND.add_string(
    "checkpoint_step", None, "latest, best or an epoch. By default the best, if the run has one."
)


def main(arguments: list[str] | None = None) -> None:
    with _COMMAND.running(arguments) as flags:
        if not flags.root_dir or not flags.input:
            raise ConfigError(
                "give the --root_dir of a run, and the --input to apply its model to."
            )
        with permanent_imports():
            from alf_like.workflow._predict.predict import predict

        checkpoint = flags.checkpoint_step and flags.checkpoint_step.lower()
        predict(one_run(flags.root_dir), checkpoint, flags.input, flags.output)


if __name__ == "__main__":
    main()
