"""Write one HTML page, with CSV and PNG files, on a run, a sweep or several folders."""

from absl import flags

from alf_like._process.startup import permanent_imports
from alf_like.bin import _command

_FLAGS = flags.FlagValues()
flags.DEFINE_multi_string(
    "root_dir",
    ["runs"],
    "A run, or a folder with runs; by default runs",
    flag_values=_FLAGS,
)
flags.DEFINE_string(
    "output",
    "report.html",
    "The page, or a folder for it; report.html by default.",
    flag_values=_FLAGS,
)


def main(arguments: list[str] | None = None) -> None:
    with _command.running("report", __doc__, _FLAGS, arguments):
        with permanent_imports():
            from alf_like.workflow._report.page import write_report

        print(write_report(_FLAGS.root_dir, _FLAGS.output))


if __name__ == "__main__":
    main()
