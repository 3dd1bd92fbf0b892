"""Write one HTML page, with CSV and PNG files, on a run, a sweep or several folders."""

from alf_like._process.startup import permanent_imports
from alf_like.bin._command import Command

_COMMAND = Command("report", __doc__)
_COMMAND.add_strings("root_dir", ["runs"], "A run, or a folder with runs; by default runs")
_COMMAND.add_string(
    "output", "report.html", "The page, or a folder for it; report.html by default."
)


def main(arguments: list[str] | None = None) -> None:
    with _COMMAND.running(arguments) as flags:
        with permanent_imports():
            from alf_like.workflow._report.page import write_report

        print(write_report(flags.root_dir, flags.output))


if __name__ == "__main__":
    main()
