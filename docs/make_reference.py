"""Prints docs/reference/gin_names.md from the code: `make reference`."""

import inspect

from alf_like._config import gin_names, gin_session
from alf_like._config.statements import to_text
from alf_like.core._configurable import annotations_of
from alf_like.core.checks import _describe

SECTIONS = {
    "trainers": "The run",
    "algorithms": "Algorithms and losses",
    "networks": "Networks",
    "optimizers": "Optimizers",
    "environments": "Environments and opponents",
    "data": "Data and its transformers",
    "core": "Schedulers",
}
START = """# Gin names

This page lists every built-in name that a gin file can use, with what each parameter takes and its
default. `make reference` writes it from the code.

Where a parameter takes "a class", write `@Name`. Where it takes something "built", write `@Name()`.
An algorithm has defaults of its own, listed below its table, which override those of the networks,
optimizers and `TrainerConfig`. A `None` among `TrainerConfig`'s training settings means
[the algorithm's default](settings.md#reinforcement-learning).
"""


def shown(value):
    binding = gin_session.writable_binding("", "", "", value)
    return f"`{to_text(binding.value) if binding else getattr(value, '__name__', value)}`"


def kind(annotation):
    """The words of the error messages, cut short for a table."""
    text = _describe(annotation).replace("a built Any (written @Name())", "any value")
    text = text.replace(" or a built PathLike (written @Name())", "").replace(" in quotes", "")
    return (
        text.replace(" (written @Name())", "")
        .replace(" (written @Name)", "")
        .replace(" (written @name)", "")
    )


def entry(name):
    record = gin_names.lookup(name)
    target = record.wrapped
    hints = annotations_of(target.__init__ if inspect.isclass(target) else target)
    summary = " ".join((inspect.getdoc(target) or "").partition("\n\n")[0].split())
    lines = [f"### {name}", "", summary, ""]
    if parameters := gin_names.parameters(record):
        lines += ["| Parameter | Takes | Default |", "|---|---|---|"]
        for key, parameter in parameters.items():
            default = (
                "required" if parameter.default is parameter.empty else shown(parameter.default)
            )
            if parameter.kind is parameter.VAR_KEYWORD:
                lines.append("| any other name | any value | |")
                continue
            lines.append(f"| `{key}` | {kind(hints[key]) if key in hints else ''} | {default} |")
        lines.append("")
    if defaults := getattr(target, "defaults", None):
        own = ", ".join(f"`{key}` = {shown(value)}" for key, value in defaults.items())
        lines += [f"Its own defaults: {own}.", ""]
    return "\n".join(lines)


def is_passed_as_it_is(name):
    return (
        gin_names.BUILT_IN[name].endswith(("_activations", "ops.losses")) or name == "clipped_exp"
    )


def page():
    for name in gin_names.BUILT_IN:  # A default is written by its gin name once that is loaded.
        gin_names.lookup(name)
    parts = [START]
    for package, title in SECTIONS.items():
        names = [n for n, module in gin_names.BUILT_IN.items() if module.split(".")[1] == package]
        parts += [f"## {title}\n", *(entry(n) for n in names if not is_passed_as_it_is(n))]
    functions = [name for name in gin_names.BUILT_IN if is_passed_as_it_is(name)]
    listed = ", ".join(f"`@{gin_names.short_name(gin_names.lookup(n))}`" for n in functions)
    return "\n".join([*parts, f"## Functions to pass\n\n{listed}.\n"])


if __name__ == "__main__":
    print(page(), end="")
