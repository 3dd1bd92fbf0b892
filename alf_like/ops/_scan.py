"""`scan`, a loop over time that is traced and compiled once, however long it is."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from alf_like.core._tracing import NeedsUnrolling, may_loop, setting
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.ops import _torch_private
from alf_like.ops._scan_reach import Reach

_SHORTEST_LOOP = 8

# From these a tracer sees where a loop's body lies, and which of its tensors outlast it.
_library = torch.library.Library("alf_like_loop", "DEF")
for _schema, _function in {
    "begin(Tensor counter, int length, bool is_backward) -> ()": lambda *_: None,
    "end() -> ()": lambda: None,
    "stacked(Tensor row, int length) -> Tensor": lambda row, n: row.new_zeros(n, *row.shape),
}.items():
    _library.impl(_library.define(_schema), _function, "CompositeExplicitAutograd")
BEGIN, END, STACKED = (
    getattr(torch.ops.alf_like_loop, name).default for name in ("begin", "end", "stacked")
)

Step = Callable[[Nest, Nest], tuple[Nest, Nest]]


def scan(step: Step, state: Nest, inputs: Nest) -> tuple[Nest, Nest]:
    """Runs `output, state = step(inputs[t], state)` for each t, as a recurrent layer does.

    `inputs` is a nest of `[T, ...]`. Returns the outputs, stacked likewise, and the last state.
    Compiled code runs the Python of `step` once, so that must do the same for every t: whatever
    changes from step to step belongs in `state` or `inputs`.
    """
    lengths = {len(leaf) for leaf in flatten(inputs)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"scan needs inputs with one length above 0, not {sorted(lengths)}")
    if may_loop.get() and min(lengths) >= _SHORTEST_LOOP and not _torch_private.is_in_torch_func():
        with setting(may_loop, False):
            return _Loop(state, inputs).run(step)
    leaves, structure = optree.tree_flatten(inputs)
    outputs = []
    for row in zip(*leaves):
        output, state = step(structure.unflatten(row), state)
        outputs.append(output)
    return map_structure(lambda *steps: torch.stack(steps), *outputs), state


class _Loop:
    """One pass of `step`, on copies that stand for every pass. Autograd's graph of it is kept.

    Tensors get right values only in compiled code, where the calls between the marks are repeated.
    """

    def __init__(self, state: Nest, inputs: Nest) -> None:
        self._state, self._state_structure = _tensors_of(state)
        self._inputs, self._input_structure = _tensors_of(inputs)
        self._length = len(self._inputs[0])
        self._counter = self._inputs[0].new_zeros(1, dtype=torch.int64)

    @contextlib.contextmanager
    def _passes(self, is_backward: bool) -> Iterator[None]:
        self._counter.fill_(self._length - 1 if is_backward else 0)
        BEGIN(self._counter, self._length, is_backward)
        yield
        self._counter.add_(-1 if is_backward else 1)
        END()

    def _row(self, steps: Tensor) -> Tensor:
        return steps.detach().index_select(0, self._counter).squeeze(0)

    def _write_row(self, steps: Tensor, row: Tensor) -> None:
        steps.index_copy_(0, self._counter, row.detach().unsqueeze(0))

    def run(self, step: Step) -> tuple[Nest, Nest]:
        carried = [leaf.detach().clone() for leaf in self._state]
        first_node, reach = _torch_private.next_node_number(), Reach(step)
        with self._passes(is_backward=False):
            self._before = [x.clone().requires_grad_(x.is_floating_point()) for x in carried]
            self._rows = [self._row(x).requires_grad_(x.requires_grad) for x in self._inputs]
            output, state = self._one_pass(step)
            self._outputs, structure = _tensors_of(output)
            self._after, state_structure = _tensors_of(state)
            layouts = [[(x.shape, x.dtype) for x in some] for some in (carried, self._after)]
            is_alike = state_structure == self._state_structure and layouts[0] == layouts[1]
            if not is_alike or reach.has_changed(self._outputs + self._after):
                raise NeedsUnrolling
            stacked = [STACKED(row.detach(), self._length) for row in self._outputs]
            for steps, row in zip(stacked, self._outputs):
                self._write_row(steps, row)
            for slot, value in zip(carried, self._after):
                slot.copy_(value.detach())
        own = {*map(id, self._before + self._rows)}
        leaves = _leaves_under(self._outputs + self._after, first_node)
        self._weights = [leaf for leaf in leaves if id(leaf) not in own]
        results = _Differentiated.apply(
            self, stacked + carried, *self._state, *self._inputs, *self._weights
        )
        count = len(stacked)
        return structure.unflatten(results[:count]), state_structure.unflatten(results[count:])

    def _one_pass(self, step: Step) -> tuple[Nest, Nest]:
        """It may not write to its arguments, since they are copies."""
        versions = [each._version for each in self._before + self._rows]
        given = self._input_structure.unflatten(self._rows)
        try:
            results = step(given, self._state_structure.unflatten(self._before))
        except RuntimeError:  # If the error is the step's own, it comes again.
            raise NeedsUnrolling from None
        if versions != [each._version for each in self._before + self._rows]:
            raise NeedsUnrolling
        return results

    def follows_gradients(self) -> list[bool]:
        """For each of the results."""
        return [each.requires_grad for each in self._outputs + self._after]

    def gradients(self, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Of the state, the inputs and the weights, from those of the results."""
        of_outputs, of_state = given[: len(self._outputs)], given[len(self._outputs) :]
        pairs = zip(self._state, of_state)
        carried = [torch.zeros_like(x) if grad is None else grad.clone() for x, grad in pairs]
        totals = [torch.zeros_like(x) for x in self._inputs + self._weights]
        sources, matters = self._before + self._rows + self._weights, self._mattering(given)
        with self._passes(is_backward=True):
            rows = [None if grad is None else self._row(grad) for grad in of_outputs]
            grads = rows + [x.clone() if flag else None for x, flag in zip(carried, matters)]
            found = _gradients(self._outputs + self._after, grads, sources)
            for slot, grad in zip(carried, found):
                slot.zero_() if grad is None else slot.copy_(grad)
            for number, (total, grad) in enumerate(zip(totals, found[len(carried) :])):
                if grad is not None:
                    self._write_row(total, grad) if number < len(self._rows) else total.add_(grad)
        return [None if grad is None else total for total, grad in zip(carried + totals, found)]

    def _mattering(self, given: Sequence[Tensor | None]) -> list[bool]:
        """Which parts of the state have a gradient in some pass. Zeros could turn into NaN."""
        results = [x for x, grad in zip(self._outputs + self._after, given) if grad is not None]
        flags = [grad is not None for grad in given[len(self._outputs) :]]
        for _ in self._before:
            reached = {*map(id, _leaves_under(results, 0))}
            flags = [flag or id(before) in reached for flag, before in zip(flags, self._before)]
            results += itertools.compress(self._after, flags)
        return flags


class _Differentiated(torch.autograd.Function):
    """Gives a loop's results their place in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, loop: _Loop, results: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.loop = loop
        ctx.set_materialize_grads(False)
        pairs = zip(results, loop.follows_gradients())
        ctx.mark_non_differentiable(*(result for result, follows in pairs if not follows))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # For a gradient of this gradient.
            raise NeedsUnrolling
        return None, None, *ctx.loop.gradients(given)


def _tensors_of(nest: Nest) -> tuple[list[Tensor], Any]:
    leaves, structure = optree.tree_flatten(nest)
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise NeedsUnrolling
    return leaves, structure


def _leaves_under(results: list[Tensor], first_node: int) -> list[Tensor]:
    """The tensors without a history that `results` have a gradient for."""
    pending: list[Any] = [result.grad_fn for result in results]
    seen, leaves = set(), [r for r in results if r.requires_grad and r.grad_fn is None]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        elif node._sequence_nr() < first_node:  # It was computed before the loop.
            raise NeedsUnrolling
        pending += (earlier for earlier, _ in node.next_functions)
    if any(leaf._backward_hooks for leaf in leaves):  # They would see each pass's gradient too.
        raise NeedsUnrolling
    return list({id(leaf): leaf for leaf in leaves}.values())


def _gradients(
    results: list[Tensor], grads: list[Any], sources: list[Tensor]
) -> list[Tensor | None]:
    pairs = [(x, grad) for x, grad in zip(results, grads) if x.requires_grad and grad is not None]
    outputs, of_outputs = zip(*pairs)
    wanted = [source for source in sources if source.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, of_outputs, True, allow_unused=True))
    return [next(found) if source.requires_grad else None for source in sources]
