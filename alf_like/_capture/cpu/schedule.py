"""Drops unused statements, fuses the rest into kernels, and gives temporaries their memory."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeVar

from alf_like._capture import loops
from alf_like._capture.cpu.statements import Map, Routine, Statement
from alf_like._capture.trace import Buffer, View

_S = TypeVar("_S", bound=Statement)

ALIGNMENT = 64
_MAX_FUSED = 48
_MOST_HOISTED_BYTES = 2**16
# Large buffers would otherwise start a multiple of the page size apart, and compete for cache sets.
_STAGGER = 5 * ALIGNMENT


def squeezed(view: View) -> View:
    return view.with_axes([axis for axis in view.axes if axis[0] != 1])


def without_unused(statements: Sequence[_S], outputs: Iterable[View]) -> list[_S]:
    needed, has_loops = {view.buffer for view in outputs}, any(map(loops.is_end, statements))
    while True:
        kept, count = [], len(needed)
        for statement in reversed(statements):
            written = [view.buffer for view in statement.writes]
            if not written or any(b.storage is not None or b in needed for b in written):
                kept.append(statement)
                needed.update(view.buffer for view in statement.reads)
        if not has_loops or len(needed) == count:  # A pass reads what the one before wrote last.
            return kept[::-1]


def _regions(statements: Iterable[Statement], more: Iterable[View] = ()) -> dict[Buffer, Buffer]:
    """For each lasting buffer, one that stands for all whose memory overlaps with its own."""
    buffers = {view.buffer for each in statements for view in each.reads + each.writes}
    buffers.update(view.buffer for view in more)
    starts = {buffer: buffer.storage.data_ptr() for buffer in buffers if buffer.storage is not None}
    regions, end = {}, -1
    for buffer in sorted(starts, key=starts.__getitem__):
        if starts[buffer] >= end:
            first = buffer
        regions[buffer], end = first, max(end, starts[buffer] + buffer.size)
    return regions


@dataclasses.dataclass(eq=False)
class Kernel:
    """Statements that run as one loop, or a single one of another kind.

    Attributes:
        local: Temporaries that only this loop uses, which need no memory.
        held: For the marks of a loop, the temporaries that must last through all of its passes.
    """

    statements: list[Statement]
    place: tuple[int, ...]  # Kernels run in the order of their places.
    local: set[Buffer] = dataclasses.field(default_factory=set)
    held: list[Buffer] = dataclasses.field(default_factory=list)

    def buffers(self) -> list[Buffer]:
        views = (view for each in self.statements for view in each.reads + each.writes)
        used = dict.fromkeys([*(view.buffer for view in views), *self.held])
        return [buffer for buffer in used if buffer not in self.local]


def _may_fault(statement: Map | Routine) -> bool:
    return "fault" in (statement.expression if isinstance(statement, Map) else statement.body)


class _Fuser:
    def __init__(self, regions: dict[Buffer, Buffer]) -> None:
        self.kernels: list[Kernel] = []
        self._regions = regions
        self._writer: dict[Buffer, Kernel] = {}
        self._reader: dict[Buffer, Kernel] = {}
        self._start = self._last = Kernel([], (0,))

    def _region(self, view: View) -> Buffer:
        return self._regions.get(view.buffer, view.buffer)

    def add(self, statement: Statement) -> None:
        """Put it into the latest kernel that it depends on, or else into the last, if it fits."""
        reads, writes = (list(map(self._region, v)) for v in (statement.reads, statement.writes))
        earlier = [*map(self._writer.get, reads + writes), *map(self._reader.get, writes)]
        latest = max(filter(None, earlier), key=lambda kernel: kernel.place, default=None)
        latest = latest or self._start
        candidates = [latest, self._last] if self._last.place > latest.place else [latest]
        kernel = next((kernel for kernel in candidates if self._fits(statement, kernel)), None)
        if kernel is None:
            kernel, number = Kernel([], ()), len(self.kernels) + 1
            self.kernels.append(kernel)
            if type(statement) is Map and statement.out.numel == 1:
                # A single number is computed early, so that it does not split a loop in two.
                kernel.place = (*latest.place, number)
            else:
                kernel.place, self._last = (number,), kernel
        kernel.statements.append(statement)
        for table, regions in ((self._reader, reads), (self._writer, writes)):
            for region in regions:
                if region not in table or table[region].place < kernel.place:
                    table[region] = kernel

    def _fits(self, new: Statement, kernel: Kernel) -> bool:
        if type(new) is not Map or not 0 < len(kernel.statements) < _MAX_FUSED:
            return False
        shape = squeezed(new.out).shape
        return all(
            type(old) is Map
            and squeezed(old.out).shape == shape
            and not _may_fault(old)
            and self._may_share_a_loop(old, new)
            and self._may_share_a_loop(new, old)
            for old in kernel.statements
        )

    def _may_share_a_loop(self, writer: Map, other: Map) -> bool:
        """Whether `other` meets what `writer` writes only at the position where it is written."""
        region, out = self._region(writer.out), squeezed(writer.out)
        if other.table and self._region(other.table) is region:
            return False
        return all(
            self._region(v) is not region or squeezed(v) == out for v in (*other.inputs, other.out)
        )


def fuse(statements: Sequence[Statement], outputs: Iterable[View]) -> list[Kernel]:
    regions, kernels, bodies = _regions(statements), [], []
    for begin, stretch, end in loops.stretches(statements):
        fuser = _Fuser(regions)
        for statement in stretch:
            fuser.add(statement)
        body = sorted(fuser.kernels, key=lambda kernel: kernel.place)
        if begin and end:
            once, body = hoisted(body)
            kernels += once
            body = [Kernel([begin], ()), *body, Kernel([end], ())]
            bodies.append(body)
        kernels += body
    users = collections.Counter(buffer for kernel in kernels for buffer in kernel.buffers())
    users.update(view.buffer for view in outputs)
    for kernel in kernels:
        written = (each.out.buffer for each in kernel.statements if type(each) is Map)
        kernel.local = {b for b in written if b.storage is None and users[b] == 1}
    for body in bodies:
        inside = collections.Counter(buffer for kernel in body for buffer in kernel.buffers())
        body[0].held = body[-1].held = [b for b in inside if inside[b] < users[b] or b.passes > 1]
    return kernels


def hoisted(
    kernels: Sequence[Kernel], noises: Sequence[View] = ()
) -> tuple[list[Kernel], list[Kernel]]:
    """The kernels of a loop that need to run only once, before it, and those of each pass."""
    regions = _regions((each for kernel in kernels for each in kernel.statements), noises)

    def regions_of(views: Iterable[View]) -> set[Buffer]:
        return {regions.get(view.buffer, view.buffer) for view in views}

    written = {k: regions_of(v for each in k.statements for v in each.writes) for k in kernels}
    writers = collections.Counter(buffer for kernel in kernels for buffer in written[kernel])
    changing, already_read = {*writers, *regions_of(noises)}, set[Buffer]()
    once, others = list[Kernel](), list[Kernel]()
    for kernel in kernels:
        read, own = set[Buffer](), set[Buffer]()
        for each in kernel.statements:
            read |= regions_of(each.reads) - own
            own |= regions_of(each.writes)
        has_one_value = all(writers[b] == 1 and b not in already_read for b in own)
        if has_one_value and not read & changing and all(map(_may_move, kernel.statements)):
            changing -= own
            once.append(kernel)
        else:
            others.append(kernel)
        already_read |= read
    return once, others


def _may_move(statement: Statement) -> bool:
    if not isinstance(statement, Map | Routine) or _may_fault(statement):
        return False
    buffers = [view.buffer for view in statement.writes]
    is_small = all(b.storage is None and b.size <= _MOST_HOISTED_BYTES for b in buffers)
    return is_small and all(v.buffer.passes == 1 for v in statement.reads + statement.writes)


def plan_memory(
    once: Sequence[Kernel], repeated: Sequence[Kernel], outputs: Iterable[View]
) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset in one arena, and the arena's size. Freed memory is used again."""
    kernels = [*once, *repeated]
    last_use = {buffer: kernel for kernel in kernels for buffer in kernel.buffers()}
    needed_again = {buffer for kernel in repeated for buffer in kernel.buffers()}
    handed_on = (b for kernel in once for b in kernel.buffers() if b in needed_again)
    kept = dict.fromkeys([*(view.buffer for view in outputs), *handed_on])
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = collections.defaultdict(list)
    end = 0
    for kernel in [*kernels, None]:
        buffers = [b for b in (kernel.buffers() if kernel else kept) if b.storage is None]
        spent = [b for b in buffers if b not in kept and last_use[b] is kernel]
        if (
            kernel
            and (pair := _overwritable(kernel, spent))
            and pair[0] not in offsets
            and pair[1] in offsets
        ):
            offsets[pair[0]] = offsets[pair[1]]
            spent.remove(pair[1])
        for buffer in (buffer for buffer in buffers if buffer not in offsets):
            size = padded(buffer.size) * buffer.passes
            offsets[buffer], end = (free[size].pop(), end) if free[size] else (end, end + size)
        for buffer in spent:
            free[padded(buffer.size) * buffer.passes].append(offsets[buffer])
    return offsets, end


def _overwritable(kernel: Kernel, spent: Sequence[Buffer]) -> tuple[Buffer, Buffer] | None:
    """A loop's only result and a spent input whose place it can take, which is still in cache."""
    loop = [each for each in kernel.statements if type(each) is Map and not each.table]
    outs = {squeezed(each.out) for each in loop if each.out.buffer not in kernel.local}
    if len(loop) < len(kernel.statements) or len(outs) != 1:
        return None
    out, inputs = outs.pop(), {squeezed(view) for each in loop for view in each.inputs}
    for buffer in spent if out.buffer.storage is None else ():
        is_alike = {v for v in inputs if v.buffer is buffer} == {
            dataclasses.replace(out, buffer=buffer)
        }
        if is_alike and buffer is not out.buffer and buffer.size == out.buffer.size:
            return out.buffer, buffer
    return None


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT + _STAGGER * (size >= 4096)
