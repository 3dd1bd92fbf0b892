"""Write a page, a figure or a baseline on a run, a sweep or several folders."""

from alf_like._process.startup import permanent_imports
from alf_like.bin._command import Command

_COMMAND = Command("report", __doc__)
_COMMAND.add_strings(
    "root_dir", [], "A run, or a folder with runs; by default runs, or none with --baseline"
)
_COMMAND.add_strings(
    "baseline", [], "Stored curves to compare with: an example's name, all, or a .json file"
)
_COMMAND.add_string(
    "output",
    "report.html",
    "The page, or a folder for it; report.html by default. A .pdf or .svg gets a figure for a "
    "paper, and a .json a baseline.",
)


def main(arguments: list[str] | None = None) -> None:
    with _COMMAND.running(arguments) as flags:
        with permanent_imports():
            from alf_like.workflow._report.page import write_report

        usual = [] if flags.baseline else ["runs"]
        print(write_report(flags.root_dir or usual, flags.output, flags.baseline))


if __name__ == "__main__":
    main()
