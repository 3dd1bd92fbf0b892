"""The table of rules, by the name of torch's operation."""

from collections.abc import Callable, Iterator

from alf_like._capture.cpu.statements import Statement

Statements = Iterator[Statement]
Rule = Callable[..., Statements]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers a function of an operation's result and of its arguments, by torch's names.

    The result is a view, or a tuple with a view or None for each of several results. The function
    raises `Unsupported` to leave a call to torch.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
